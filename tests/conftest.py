import os

# These are read when torch and the Hub's client are imported. Each worker of pytest-xdist has a core.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
# The commands are compared with the CPU, also on a machine with a GPU.
os.environ["ACCELERATE_USE_CPU"] = str("STAND_IN_DEVICE" not in os.environ)

import pytest
import torch
from fake_vllm import FakeServer, FakeVLLM, save_checkpoint
from hypothesis import settings
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, GenerationMixin

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"t5_small", "smollm"} & {*item.fixturenames}:
            item.add_marker("download")
    # With the slow tests first, no worker is left alone with one at the end.
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


@pytest.fixture(autouse=True)
def stock_generate():
    """Undo `install()` after each test, so that none passes thanks to an earlier one."""
    yield
    if "__init_subclass__" in vars(GenerationMixin):
        del GenerationMixin.__init_subclass__
        family = [GenerationMixin]
        for cls in family:
            family += cls.__subclasses__()
            if hasattr(generate := vars(cls).get("generate"), "_takes_strategy"):
                cls.generate = generate.__wrapped__


@pytest.fixture(scope="session")
def t5_small():
    name = "google-t5/t5-small"
    return AutoModelForSeq2SeqLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)


@pytest.fixture(scope="session")
def smollm():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(name, padding_side="left")


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """The model behind the stand-in for vLLM, its tokenizer, and their folder."""
    folder = tmp_path_factory.mktemp("checkpoint")
    return *save_checkpoint(folder), folder


@pytest.fixture
def vllm_server(tiny_checkpoint, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.setattr("urllib3.Retry.get_backoff_time", lambda retry: 0.01)
    server = FakeServer(FakeVLLM(*tiny_checkpoint))
    yield server
    server.stop()
