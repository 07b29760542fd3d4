"""The systematic beam: Fearnhead and Clifford's (2003) resampling of a particle filter, on prefixes.

Each step includes a candidate of weight w with probability min(1, c·w), and divides w by that.
"""

import torch
from torch import Tensor

from sbs_decode.search.gumbel import Nodes
from sbs_decode.search.noise import uniform
from sbs_decode.strategies.design_beams.candidates import Candidates, Split, Units
from sbs_decode.strategies.design_beams.policy import DesignPolicy


class SystematicPolicy(DesignPolicy):
    def parent_log_weights(self, beam: Nodes) -> Tensor:
        return beam.log_probs - self.log_inclusion

    def draw(self, candidates: Candidates, noise_keys: Tensor) -> tuple[Units, Tensor]:
        # A certain unit covers exactly one point of the line, so the others fall as they would without it.
        k = candidates.k
        split = Split(candidates, k)
        certain = Units(*(field[:, :k] for field in split.heavy))  # at -1e17, more can round to the cutoff
        seats = k - certain.is_present.sum(1, keepdim=True)
        points = uniform(noise_keys) + torch.arange(k, device=noise_keys.device)
        drawn = certain.join(split.light_at(points / seats, seats))
        return drawn, (drawn.log_weights - split.log_cutoff).clamp(max=0)
