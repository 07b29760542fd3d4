"""How far BLEU or chrF may lie beyond what a sample's own spread suggests.

Ten rows often miss a choice that changes the score, and then show too small a spread as well. This predicts
the size of such a change from the reference's length and the model's entropy, and so does not collapse when
the rows agree. It is a model of translations, fitted on those of t5-small, and no bound.
"""

from typing import NamedTuple

from torch import Tensor

from sbs_decode.estimators.arguments import holds_whole_support
from sbs_decode.estimators.intervals import Range
from sbs_decode.estimators.weights import Weighting
from sbs_decode.text.references import EOS_END, PADDING_END

FEWEST_ROWS = 10


class _Changes(NamedTuple):
    """Squared changes of the score, times the number of tokens in the reference."""

    fall: float
    """As a share of the score, since a wrong token costs more where there is more to lose."""
    rise: float
    """In points, since even a poor output can hit upon a phrase."""


_CHANGES = {"bleu": _Changes(1.7, 1400), "chrf": _Changes(0.3, 2000)}
_PER_NAT = _Changes(0.05, 15)  # the higher the entropy, the likelier that outputs differ altogether
_SPREAD = 0.15  # times the rows' own variance
# Where the rows hold most of the probability, the rest hangs on a few choices, and one may change everything.
_MORE_IF_COVERED = 2


def score_allowance(weighting: Weighting, values: Tensor, metric: str) -> Range | None:
    """For `values` `[B, k]`, or None if the rows are too few to tell a typical score."""
    sample, shares = weighting.sample, weighting.surpluses  # each row's share of the unsampled mass
    is_enough = (sample.valid.sum(1) >= FEWEST_ROWS) | holds_whole_support(sample)
    if values.shape[1] < FEWEST_ROWS or not is_enough.all():
        return None
    assert sample.reference_ends is not None
    length = (sample.reference_ends != PADDING_END).sum(1) / (sample.reference_ends == EOS_END).sum(1)
    score, entropy = ((shares * each).sum(1) for each in (values, sample.token_entropies.sum(2)))
    spread = _SPREAD * (shares * (values - score[:, None]).square()).sum(1)
    fall, rise = (base + each * entropy for base, each in zip(_CHANGES[metric], _PER_NAT, strict=True))
    # With n rows, a skewed distribution's effect on the squared margin shrinks as n to the power of -1.5.
    mass = weighting.unsampled_mass().clamp(max=1)
    scale = mass * shares.square().sum(1) ** 0.75 * (1 + _MORE_IF_COVERED * (1 - mass) ** 1.5)
    return Range(*(scale * (spread + change / length).sqrt() for change in (fall * score.square(), rise)))
