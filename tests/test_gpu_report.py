import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_the_report_runs_on_a_cpu_at_a_tiny_size(tmp_path):
    options = [f"PYTHON={sys.executable}", f"ARGS=--device cpu --tiny --out {tmp_path}"]
    result = subprocess.run(["make", "gpu-report", *options], cwd=Path(__file__).parents[1], check=False)
    assert result.returncode == 0, [path.read_text() for path in tmp_path.glob("*.log")]

    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert report.count(": done") == 4
    assert "optimized over compiled-sampling" in report
    assert re.search(r"\| short-prompt \| bfloat16 (\| \d+\.\d\dx \(\S+\) ){6}\|", report)
    figures = re.findall(r"!\[.*\]\((.*)\)", report)
    assert len(figures) == 4
    assert all((tmp_path / figure).stat().st_size > 1000 for figure in figures)
    assert {"diversity.csv", "estimation.csv"} <= {path.name for path in tmp_path.glob("experiments/*")}
