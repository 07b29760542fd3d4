"""What the benchmark measures, and its report."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import mean

from floors import Profile
from measuring import Cost, print_table
from workloads import COMPILED, DEFAULT, OPTIMIZED, STOCK


@dataclass
class Result:
    """Of one workload in one dtype."""

    costs: dict[str, list[Cost]] = field(default_factory=lambda: defaultdict(list))
    """Each mode's cost for each seed."""
    peers: list[str] = field(default_factory=list)
    """The modes that are another library's."""
    failed: list[str] = field(default_factory=list)
    """The modes that raised an error."""
    rows: int = 0
    nodes: int = 0
    profile: Profile | None = None
    """Of the first seed."""
    start_up: Cost | None = None
    """Of the command. Its seconds are taken off, but its peak, which is mostly the model, is not."""

    @property
    def peer(self):
        """The fastest of them."""
        return min(self.peers, key=lambda mode: sum(self.seconds(mode)), default="")

    def seconds(self, mode):
        return [cost.seconds for cost in self.costs[mode]]

    def speed_up(self, ours, others):
        """The fastest other mode's total time over ours, with the range over the seeds."""
        if ours not in self.costs or not (others := [mode for mode in others if mode in self.costs]):
            return ""
        mine, theirs = self.seconds(ours), min(map(self.seconds, others), key=sum)
        ratios = [their / our for their, our in zip(theirs, mine, strict=True)]
        return f"{sum(theirs) / sum(mine):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"


def report(results):
    """`results` maps a workload's name and a dtype to a `Result`."""
    for title, cells in {
        "Speed-up over the peer": _over_peer,
        "Speed-up over stock": _over_stock,
        "Mean seconds": _seconds,
        "Peak MB": _megabytes,
        "Floors": _floors,
    }.items():
        rows = {key: {name: text for name, text in cells(each) if text} for key, each in results.items()}
        if columns := dict.fromkeys(name for row in rows.values() for name in row):
            print_table(
                [title, "dtype", *columns],
                [[*key, *(row.get(name, "") for name in columns)] for key, row in rows.items() if row],
            )


def _over_peer(result):
    yield "peer", result.peer
    for ours in (DEFAULT, OPTIMIZED):
        yield ours, result.speed_up(ours, [result.peer])


def _over_stock(result):
    for name, others in {"fastest stock": STOCK, STOCK[2]: STOCK[2:], COMPILED: [COMPILED]}.items():
        for ours in (DEFAULT, OPTIMIZED):
            yield f"{ours} over {name}", result.speed_up(ours, others)


def _seconds(result):
    for mode in result.costs:
        yield mode, f"{mean(result.seconds(mode)):.3f}"
    if result.start_up:
        yield "start-up, taken off", f"{result.start_up.seconds:.2f}"


def _megabytes(result):
    for mode, costs in result.costs.items():
        if not math.isnan(peak := max(cost.megabytes for cost in costs)):
            yield mode, f"{peak:.0f}"
    if result.start_up:
        yield "start-up, included", f"{result.start_up.megabytes:.0f}"


def _floors(result):
    if result.nodes:
        yield "forward rows / trie nodes", f"{result.rows / result.nodes:.2f}"
    if profile := result.profile:
        yield "time / products", f"{result.seconds(OPTIMIZED)[0] / profile.products:.2f}"
        if result.peer:  # the speed-up if nothing but the products took time
            yield "peer's time / products", f"{result.seconds(result.peer)[0] / profile.products:.2f}"
        for name, seconds in profile._asdict().items():
            yield name.replace("_", " "), f"{seconds / sum(profile):.0%}"
