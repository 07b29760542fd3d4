"""What decides a run's results, and what it ran on."""

import platform
from collections.abc import Sequence
from typing import Any

import torch

from sbs_decode.experiments.config import Config
from sbs_decode.experiments.data import Sentence
from sbs_decode.experiments.store import Record
from sbs_decode.jobs.identity import digest, versions
from sbs_decode.text.languages import Languages
from sbs_decode.text.loading import model_revision

_LIBRARIES = ("torch", "transformers", "tokenizers", "accelerate", "sacrebleu")


def identity(config: Config, experiment: str, sentences: Sequence[Sentence], languages: Languages) -> Record:
    """A run may add only to results with the same identity, which leaves out paths and batch sizes."""
    identity = {
        "model_revision": model_revision(config.model),
        "sentences_digest": digest(sentences),
        "languages": config.data.languages,
        **config.model_dump(include={"prefix", "dtype", "seed"}),
        **getattr(config, experiment).model_dump(exclude={"batch_size"}),
    }
    return identity | ({"language_tags": list(languages)} if any(languages) else {})


def environment(device: torch.device, processes: int) -> dict[str, Any]:
    return {
        "versions": {"python": platform.python_version()} | versions(*_LIBRARIES),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "processes": processes,
    }
