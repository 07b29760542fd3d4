"""Stochastic beam search as a strategy: the search, with its trace recorded."""

from torch import Tensor

from sbs_decode.core.checks import check_count
from sbs_decode.core.engine import Engine
from sbs_decode.core.gumbel import Nodes
from sbs_decode.core.noise import Seed, root_keys
from sbs_decode.core.search import search, select
from sbs_decode.core.sequence_model import SequenceModel, SequenceModelEngine
from sbs_decode.core.step import Policy
from sbs_decode.core.trace import TraceRecorder
from sbs_decode.samples import Samples


def stochastic_beam_search(model: SequenceModel, k: int, seed: Seed = None, repeats: int = 1) -> Samples:
    """Draw k sequences without replacement for each input, in order, `repeats` times independently."""
    check_count("repeats", repeats)
    return traced_search(SequenceModelEngine(model), root_keys(seed, model.batch_size, repeats), k)


def traced_search(engine: Engine, keys: Tensor, k: int, policy: Policy = select) -> Samples:
    """One search per key, by `select` or by a policy that prunes further."""
    roots = Nodes.roots(keys.to(engine.device), k)
    recorder = TraceRecorder(roots, engine.max_length)
    history = search(engine, roots, policy, recorder)
    trace = recorder.finish()
    return Samples.from_history(
        history,
        gumbels=history.beam.gumbels,
        threshold=trace.threshold,
        log_unsampled_mass=trace.log_unsampled_mass,
        trail=trace,
        root_keys=trace.keys[:, 0],
    )
