import os
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch

from sbs_decode.jobs.processes import Processes, joined_processes


@pytest.mark.parametrize(
    ("gpu", "count", "launched_for_cpu", "wanted", "device"),
    [
        ("cuda", 1, "False", None, None),
        ("cuda", 1, "True", None, "cpu"),
        ("cuda", 4, "True", None, "cpu"),
        ("cuda", 4, "False", None, "cuda:1"),
        ("cuda", 4, "False", "cuda", "cuda:1"),
        ("cuda", 4, "False", "cpu", "cpu"),
        ("mps", 4, "False", None, "cpu"),
    ],
)
def test_each_process_picks_its_device(monkeypatch, gpu, count, launched_for_cpu, wanted, device):
    monkeypatch.setenv("ACCELERATE_USE_CPU", launched_for_cpu)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device(gpu))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    assert Processes(count, count - 1, count - 1).device(wanted) == device


def test_processes_meet_on_the_cpu_wait_for_days_and_share_the_cores(monkeypatch):
    seen = {}

    def state(**arguments):
        seen.update(arguments)
        numbers = {"num_processes": 4, "process_index": 1, "local_process_index": 1}
        return SimpleNamespace(**numbers, destroy_process_group=lambda: None)

    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr("accelerate.PartialState", state)
    monkeypatch.setattr(torch.distributed, "new_group", seen.update)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(8), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: seen.update(threads=threads))
    with joined_processes() as processes:
        assert not processes.is_main
    assert (seen["cpu"], seen["threads"]) == (True, 2)
    assert seen["timeout"] > timedelta(days=1)
