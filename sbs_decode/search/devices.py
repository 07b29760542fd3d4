"""Where float64 state lives."""

import torch

WITHOUT_FLOAT64 = {"mps"}


def float64_device(device: torch.device) -> torch.device:
    """The device itself, or the CPU in place of Apple's MPS, which has no float64."""
    return torch.device("cpu") if device.type in WITHOUT_FLOAT64 else device
