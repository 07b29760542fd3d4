import re
import subprocess
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
import benchmark
import gpu_report
import workloads


@pytest.mark.slow
def test_the_report_runs_on_a_cpu_at_a_tiny_size(tmp_path):
    options = [f"PYTHON={sys.executable}", f"ARGS=--device cpu --tiny --out {tmp_path}"]
    result = subprocess.run(["make", "gpu-report", *options], cwd=Path(__file__).parents[1], check=False)
    assert result.returncode == 0, [path.read_text() for path in tmp_path.glob("*.log")]

    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert report.count(": done") == 5
    assert report.count("| Speed-up over stock |") == 1
    assert "optimized over compiled-sampling" in report
    assert re.search(r"\| short-prompt \| bfloat16 (\| \d+\.\d\dx \(\S+\) ){6}\|", report)
    figures = re.findall(r"!\[.*\]\((.*)\)", report)
    assert len(figures) == 4
    assert all((tmp_path / figure).stat().st_size > 1000 for figure in figures)
    assert {"diversity.csv", "estimation.csv"} <= {path.name for path in tmp_path.glob("experiments/*")}


def test_a_part_that_fails_or_lacks_a_package_costs_only_its_row(tmp_path, monkeypatch):
    def refuse(name, args):
        raise OSError("no room")

    scripts = {
        "single": "import os; os.kill(os.getpid(), 9)",
        "short-prompt": "print('| s |\\n| --- |\\n| 1.5 |')",
    }
    monkeypatch.setattr(gpu_report, "benchmark", lambda name, args: ["-c", scripts[name]])
    monkeypatch.setattr(gpu_report, "cuda_tests", refuse)
    monkeypatch.setattr(gpu_report, "find_spec", lambda package: None if package == "pydantic" else package)
    monkeypatch.setattr(sys, "argv", ["", "--device", "cpu", "--tiny", "--out", str(tmp_path)])
    assert gpu_report.main() == 1
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    for part in (
        "tests: failed",
        "diversity: skipped, since it needs pydantic,",
        "single: failed",
        "| 1.5 |",
    ):
        assert part in report


def test_a_mode_that_fails_leaves_the_timings_of_the_others(monkeypatch, capsys):
    def generate(model, mode, *arguments, original=workloads.generate):
        if mode == workloads.OPTIMIZED:
            raise RuntimeError("no such kernel")
        return original(model, mode, *arguments)

    monkeypatch.setattr(workloads, "generate", generate)
    options = "--workloads single --random-weights tiny --seeds 0 --dtype float32 --modes optimized default"
    monkeypatch.setattr(sys, "argv", ["", *options.split()])
    with pytest.raises(SystemExit, match="no timings for optimized"):
        benchmark.main()
    assert "| Mean seconds | dtype | default |" in capsys.readouterr().out
