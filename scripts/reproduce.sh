#!/bin/sh
# Redo an experiment's published figures and tables, in docs/figures/.
# Usage: scripts/reproduce.sh diversity|estimation [--source FILE --reference FILE] [--redraw]
set -eu
root=$(dirname "$0")/..
experiment=${1:?name the experiment: diversity or estimation}
shift
sbs-decode "$experiment" "$root/configs/cpu.yaml" "$@"
sbs-decode "$experiment" "$root/configs/cpu-detail.yaml" "$@"
cd "$root/docs/figures"
runs=../../runs
if [ "$experiment" = diversity ]; then
    cp -v $runs/cpu/diversity.png $runs/cpu/diversity*.csv .
    cp -v $runs/cpu-detail/diversity.png diversity-cuts.png
    cp -v $runs/cpu-detail/diversity-comparisons.csv diversity-cuts.csv
else
    cp -v $runs/cpu/estimation-error.png $runs/cpu/estimation-error.csv .
    cp -v $runs/cpu-detail/estimation-bleu.png $runs/cpu-detail/estimation-entropy.png $runs/cpu-detail/estimation.csv .
fi
