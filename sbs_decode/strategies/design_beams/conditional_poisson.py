"""The conditional Poisson beam (Meister, Amini, Vieira and Cotterell, 2021).

Each step draws a set of k candidates in proportion to the product of their odds p/(1-p), where p is the
probability of the whole prefix. It is as if each were included alone with odds c·p/(1-p), for any c,
given that k succeed. The heavy candidates each get such a trial. The light ones are hit by a Poisson
process, which has their odds exactly as long as it hits none twice.
"""

import math

import torch
from torch import Tensor

from sbs_decode.designs.poisson_binomial import ExactlyK
from sbs_decode.search.gumbel import Nodes
from sbs_decode.search.noise import child_keys, uniform
from sbs_decode.search.step import Step
from sbs_decode.search.vocabulary import NextTokens
from sbs_decode.strategies.design_beams.candidates import Candidates, Split, Units
from sbs_decode.strategies.design_beams.policy import DesignPolicy

# No light candidate has greater odds. The draws are exact for any value, and this one keeps the marginals
# within about 1e-6, the rounding error of a float32 logit.
_LIGHT_ODDS = 2e-3
_MAX_TRIALS = 32  # per proposal; about one in √k fits


class ConditionalPoissonPolicy(DesignPolicy):
    def __call__(self, beam: Nodes, next_tokens: NextTokens) -> Step:
        logits, rows, temperature = next_tokens.logits, next_tokens.rows, next_tokens.temperature
        self._squared = NextTokens(logits, rows, temperature / 2, blocks=next_tokens.blocks)
        step = super().__call__(beam, next_tokens)
        del self._squared  # it holds the logits
        return step

    def parent_log_weights(self, beam: Nodes) -> Tensor:
        return beam.log_probs

    def draw(self, candidates: Candidates, noise_keys: Tensor) -> tuple[Units, Tensor]:
        # As x/(1+x) ≥ min(1, x)/2, c is at most that of a capped sample of 2k. Odds of 2/k seldom collide.
        k = candidates.k
        split = Split(candidates, 2 * k, min(_LIGHT_ODDS, 2 / k))
        trials = _Trials(split, k)
        attempts = torch.zeros_like(noise_keys)
        while True:
            heavy, light, accepted = trials.propose(child_keys(noise_keys, attempts))
            if accepted.all():
                squares = self._light_squares(candidates, split)
                return heavy.join(light), trials.log_marginals(light, squares)
            attempts += ~accepted  # the others will propose the same again

    def _light_squares(self, candidates: Candidates, split: Split) -> Tensor:
        """The sum `[B, 1]` of the squares of the light weights."""
        # At half the temperature, a block's mass over its peak is Σ (p / peak)².
        rows = candidates.rows
        log_ratios = (self._squared.block_log_probs(rows) - self._squared.peak_log_probs(rows)).flatten(1)
        squares = (2 * (candidates.log_peaks - split.log_cutoff) + log_ratios.nan_to_num()).exp()
        squares.scatter_(1, split.opened_blocks, split.opened_light.square().sum(-1))
        return squares.sum(1, keepdim=True)


class _Trials:
    """Independent inclusions with odds c·p/(1-p), where c makes k of them succeed on average."""

    def __init__(self, split: Split, k: int) -> None:
        self.split, self.k = split, k
        self.ranks = torch.arange(split.heavy.ids.shape[1], device=split.log_cutoff.device)
        log_odds = _log_odds(split.heavy.log_weights)
        anchor = log_odds[:, k - 1, None].maximum(split.log_cutoff)
        # Where there are fewer than k candidates, gaps fill the set.
        fills = ~split.heavy.is_present & (self.ranks < k) & (split.light_total == 0)
        logits = (log_odds - anchor).masked_fill(fills, math.inf)

        # Bisect for log c. It decides how soon a draw is accepted, and has no effect on its distribution.
        light_odds = split.light_total * (split.log_cutoff - anchor).exp()
        shift = torch.zeros_like(anchor)
        for halvings in range(16):
            expected = (logits + shift).sigmoid().sum(1, keepdim=True) + light_odds * shift.exp()
            shift -= (expected - k).sign() * 32 / 2**halvings
        self.logits, self.log_c = logits + shift, shift - anchor
        self.cutoff = split.log_cutoff.exp()
        self.cutoff_odds = (split.log_cutoff - anchor + shift).exp()
        """`[B, 1]`: c times the cutoff, which turns light weights into odds."""

    def propose(self, noise_keys: Tensor) -> tuple[Units, Units, Tensor]:
        """Heavy and light candidates, and whether `[B, 1]` to accept them as the draw."""
        streams = child_keys(noise_keys, torch.arange(4, device=noise_keys.device))
        heavy_keys, count_keys, light_keys, thinning_keys = streams.split(1, 1)
        trials = torch.arange(min(_MAX_TRIALS, 4 * math.isqrt(self.k)), device=noise_keys.device)
        noise = uniform(child_keys(child_keys(heavy_keys, trials)[..., None], self.split.heavy.ids[:, None]))
        included = noise < self.logits.sigmoid()[:, None]
        seats = self.k - included.sum(-1)

        # A trial fits in proportion to the chance that the process makes one hit for each seat left.
        rate = self.split.light_total * self.cutoff_odds / (1 - self.cutoff)
        log_chances = _log_poisson(seats.double(), rate) - _log_poisson(rate.floor(), rate)
        fits, first = (uniform(child_keys(count_keys, trials)).log() < log_chances).max(1, keepdim=True)
        heavy = self.split.heavy.where(included.take_along_dim(first[..., None], 1)[:, 0])
        shares = uniform(child_keys(light_keys, self.ranks[: self.k]))
        light = self.split.light_at(shares, seats.gather(1, first) * fits)

        # The hits came in proportion to p/(1 - cutoff), and thinning turns that into p/(1-p).
        kept = ((1 - self.cutoff) / (1 - light.log_weights.exp())).where(light.is_present, 1)
        ids = light.ids.where(light.is_present, -1).sort().values
        collides = ((ids.diff() == 0) & (ids[:, 1:] >= 0)).any(1, keepdim=True)
        return heavy, light, fits & ~collides & (uniform(thinning_keys) < kept.prod(1, keepdim=True))

    def log_marginals(self, light: Units, light_squares: Tensor) -> Tensor:
        """log π for every heavy candidate and then these light ones, given the light weights' squares."""
        light_logits = _log_odds(light.log_weights) + self.log_c
        hits, odds = light_logits.sigmoid(), self.cutoff_odds
        # A light trial succeeds with probability cp/(1 + (c-1)p), here to second order.
        mean = odds * self.split.light_total - odds * (odds - self.cutoff) * light_squares
        tail = mean[:, 0] - hits.sum(1), (odds**2 * light_squares)[:, 0] - hits.square().sum(1)
        logits = torch.cat([self.logits, light_logits], 1)
        event = ExactlyK(logits.sigmoid(), (-logits).sigmoid(), self.k, tail)
        return (event.singles() / event.total()[:, None]).log().clamp(max=0)


def _log_odds(log_probs: Tensor) -> Tensor:
    """log(p / (1 - p)), which stays finite where p has rounded to 1."""
    return log_probs - log_probs.expm1().neg().clamp(min=1e-300).log()


def _log_poisson(count: Tensor, rate: Tensor) -> Tensor:
    """log P(count), up to a term in the rate alone."""
    return (count.xlogy(rate) - (count + 1).lgamma()).masked_fill(count < 0, -math.inf)
