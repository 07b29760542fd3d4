import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_everything_runs_on_a_stand_in_accelerator():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", str(Path(__file__).parent / "devices")]
    result = subprocess.run(
        command, env=os.environ | {"STAND_IN_DEVICE": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
