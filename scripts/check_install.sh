#!/usr/bin/env bash
# Install the last commit as a stranger would, from a wheel and from a git URL, in a new environment
# outside the checkout. After each, run the README's first example and the command.
set -euo pipefail

checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

unset PYTHONPATH
"${PYTHON:-python3}" -m venv env
export PATH=$scratch/env/bin:$PATH

git clone --quiet "$checkout" source
pip wheel --quiet --no-deps --wheel-dir dist ./source
cp source/constraints.txt source/examples/sentences.en .
awk '/^```/ && inside { exit } inside { print } /^```python/ { inside = 1 }' source/README.md > example.py
[ -s example.py ] || { echo "README.md has no python block" >&2; exit 1; }
rm -rf source

for package in dist/*.whl "git+file://${checkout// /%20}"; do
    echo "== $package"
    pip install --quiet --no-compile -c constraints.txt "$package"
    python example.py
    sbs-decode sample google-t5/t5-small --prefix "translate English to French: " -k 2 \
        --file sentences.en > samples.jsonl
    [ "$(wc -l < samples.jsonl)" -eq "$(wc -l < sentences.en)" ]
    pip uninstall --quiet --yes sbs-decode
done
echo "Both installs work."
