"""What decides a run's results, and what it ran on."""

import hashlib
import json
import platform
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers.utils import cached_file

from sbs_decode.experiments.config import Config
from sbs_decode.experiments.data import Sentence
from sbs_decode.experiments.store import Record

_LIBRARIES = ("sbs-decode", "torch", "transformers", "tokenizers", "accelerate", "sacrebleu")
_MODEL_FILES = (".bin", ".json", ".model", ".safetensors", ".spm")


def record(config: Config, experiment: str, sentences: Sequence[Sentence], results: int) -> Record:
    """A run may add only to results of the same `identity`, which leaves out paths and batch sizes."""
    identity = {
        "model_revision": model_revision(config.model),
        "sentences_digest": hashlib.sha256(json.dumps(sentences).encode()).hexdigest()[:16],
        "languages": config.data.languages,
        **config.model_dump(include={"prefix", "dtype", "seed"}),
        **getattr(config, experiment).model_dump(exclude={"batch_size"}),
    }
    return {"experiment": experiment, "identity": identity, "results": results, "config": config.model_dump()}


def model_revision(name_or_folder: str) -> str:
    """The commit of a model on the Hub, or a digest of the files of a local one."""
    folder = Path(name_or_folder)
    if not folder.is_dir():
        return Path(str(cached_file(name_or_folder, "config.json"))).parent.name
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.suffix in _MODEL_FILES and not path.name.endswith(".run.json"):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"sha256:{digest.hexdigest()[:16]}"


def environment(device: torch.device, processes: int) -> dict[str, Any]:
    return {
        "versions": {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "processes": processes,
    }
