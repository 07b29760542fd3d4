"""The RMS norm of most architectures, for a CPU."""

import math
from typing import Any

import torch
from torch import Tensor


class RmsNorm:
    """w·x / √(mean x² + ε) is √d·w·x / hypot(‖x‖, √(d·ε)), which takes half as many operations."""

    def __init__(self, module: Any) -> None:
        weight, self._stock = module.weight.detach(), module.forward
        self._dtype, self._scale = weight.dtype, weight.float() * math.sqrt(weight.shape[-1])
        self._floor = self._scale.new_tensor(math.sqrt(weight.shape[-1] * module.variance_epsilon))

    def forward(self, hidden_states: Tensor) -> Tensor:
        dtype = hidden_states.dtype
        if dtype != self._dtype or dtype == torch.float64 or hidden_states.shape[-1] != self._scale.shape[-1]:
            return self._stock(hidden_states)
        return self.normalize(hidden_states)

    def normalize(self, states: Tensor) -> Tensor:
        if states.dtype != torch.float32:
            return self.normalize(states.float()).to(states.dtype)
        norms = torch.linalg.vector_norm(states, 2, -1, True).hypot_(self._floor)
        return torch.div(states, norms).mul_(self._scale)
