"""The studies of docs/results/when-to-use.md, which `measure_equal_time.py` runs."""
