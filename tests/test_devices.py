import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiny_commands import tiny_tokenizer
from toys import tiny_llama

from sbs_decode.jobs.loading import load_pretrained


@pytest.mark.slow
def test_everything_runs_on_a_stand_in_accelerator():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", str(Path(__file__).parent / "devices")]
    result = subprocess.run(
        command, env=os.environ | {"STAND_IN_DEVICE": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="this machine may have a usable one")
def test_an_apple_gpu_that_is_reported_but_unusable_is_not_the_default(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    tiny_llama().save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    model, _ = load_pretrained(str(tmp_path))
    assert model.device.type == "cpu"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Triton is made for Linux")
def test_the_compiled_step_builds_for_cuda():
    script = Path(__file__).parents[1] / "scripts" / "build_for_cuda.py"
    result = subprocess.run([sys.executable, script, "--cases", "llama"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "kernels built" in result.stdout
