#!/bin/sh
# Redo an experiment's published figures and tables, in docs/figures/.
# Usage: scripts/reproduce.sh diversity|estimation [--source FILE --reference FILE] [--redraw]
set -eu
root=$(dirname "$0")/..
experiment=${1:?name the experiment: diversity or estimation}
shift
written=$(sbs-decode "$experiment" "$root/configs/cpu.yaml" "$@")
echo "$written" | grep -v '\.pdf$' | while read -r file; do cp -v "$file" "$root/docs/figures/"; done
