"""The processes that `accelerate launch`, torchrun or mpirun started.

They exchange only Python objects, so they talk through gloo on the CPU whatever device the model is on.
That works on a Mac too, and no GPU watchdog ends a run in which one process lags.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from sbs_decode.errors import InputError
from sbs_decode.extras import import_extra
from sbs_decode.jobs.identity import differences

Task = TypeVar("Task")
Value = TypeVar("Value")

_COUNT_VARIABLES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_PATIENCE = timedelta(days=14)  # a process that dies closes its connection, which is noticed at once


@dataclass(frozen=True)
class Processes:
    """Only the main process touches the results, so the machines need no shared disk."""

    count: int = 1
    rank: int = 0
    local_rank: int = 0
    group: Any = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def device(self, wanted: str | None = None) -> str | None:
        """This process's device. None stands for the default, which is the GPU if there is one."""
        if not wanted and os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes"):
            return "cpu"
        gpu = torch.accelerator.current_accelerator(check_available=True)
        if self.count == 1 or gpu is None or wanted not in (None, gpu.type):
            return wanted
        if gpu.type == "mps":  # a Mac has one GPU, which the processes would only fight over
            return wanted or "cpu"
        index = self.local_rank % torch.accelerator.device_count()
        torch.accelerator.set_device_index(index)
        return f"{gpu.type}:{index}"

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, once all have given one."""
        values = [value] * self.count
        if self.count > 1:
            try:
                dist.all_gather_object(values, value, self.group)
            except RuntimeError as error:
                raise ConnectionError(f"another process of this run has stopped ({error})") from error
        return values

    def from_main(self, value: Value) -> Value:
        return self.gather(value)[0]

    def check_same(self, identity: Mapping[str, Any]) -> None:
        """Refuse to go on if a process has other data, another model or other settings than the main one."""
        main, *others = self.gather(identity)
        for rank, other in enumerate(others, 1):
            if changes := differences(other, main, "{} is {!r} there and {!r} in the main process"):
                raise InputError(f"process {rank} was given a different run: {changes}")

    def in_rounds(
        self, tasks: Sequence[Task], run: Callable[[Task], list[Value]]
    ) -> Iterator[tuple[Sequence[Task], list[Value]]]:
        """Give each process one task at a time, and yield the round's tasks with all their results."""
        for start in range(0, len(tasks), self.count):
            share = tasks[start : start + self.count]
            own = run(share[self.rank]) if self.rank < len(share) else []
            yield share, [result for results in self.gather(own) for result in results]


@contextmanager
def joined_processes() -> Iterator[Processes]:
    """Connect to the other processes, if a launcher started any."""
    if all(int(os.environ.get(name) or 1) <= 1 for name in _COUNT_VARIABLES):
        yield Processes()
        return
    with _output_to_stderr():  # some versions of gloo announce each connection among the results
        state = import_extra("accelerate").PartialState(cpu=True)
        group = dist.new_group(timeout=_PATIENCE)
    share_cores(int(os.environ["LOCAL_WORLD_SIZE"]))
    try:
        yield Processes(state.num_processes, state.process_index, state.local_process_index, group)
    finally:
        state.destroy_process_group()


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Native code writes to the file descriptor, which `redirect_stdout` leaves alone."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(original, 1)
        os.close(original)


def share_cores(neighbours: int) -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    torch.set_num_threads(max(1, min(torch.get_num_threads(), cores // neighbours)))
