"""These tests change torch for the whole process, so tests/test_devices.py runs them in one of their own."""

import os

import pytest

if "STAND_IN_DEVICE" not in os.environ:
    collect_ignore_glob = ["*.py"]


@pytest.fixture(params=["one device", "MPS"])
def device(request, monkeypatch):
    """The first stand-in device, as a CUDA card or under the limits of Apple's MPS."""
    import stand_in

    if request.param == "MPS":
        monkeypatch.setattr("sbs_decode.search.devices.WITHOUT_FLOAT64", {stand_in.TYPE})
    with stand_in.running(is_mps=request.param == "MPS"):
        yield f"{stand_in.TYPE}:0"
