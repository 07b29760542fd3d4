"""Load a text model and its tokenizer, refusing those that would load and then give nonsense."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
)
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils import cached_file, logging

from sbs_decode.errors import InputError
from sbs_decode.jobs.adapters import base_model_of, with_adapter

_MODEL_FILES = (".bin", ".json", ".model", ".safetensors", ".spm")


def load_pretrained(name_or_folder: str, device: Any = None, dtype: Any = None) -> tuple[Any, Any]:
    """The model and the tokenizer. The default is the GPU in the checkpoint's dtype, or a CPU in float32."""
    logging.disable_progress_bar()
    device = _choose_device(device)
    try:
        model, tokenizer = _load(name_or_folder, dtype or ("float32" if device.type == "cpu" else "auto"))
    except (ImportError, OSError, ValueError, SafetensorError) as error:
        raise InputError(f"cannot load the model {name_or_folder!r}: {error}") from error
    return model.to(device), tokenizer


def model_revision(name_or_folder: str) -> str:
    """The commit of a model on the Hub, or a digest of the files of a local one."""
    folder, base = Path(name_or_folder), base_model_of(name_or_folder)
    if folder.is_dir():
        files = [path for path in sorted(folder.iterdir()) if path.suffix in _MODEL_FILES]
        with ThreadPoolExecutor() as pool:
            digests = pool.map(_file_digest, [path for path in files if not path.name.endswith(".run.json")])
        revision = f"sha256:{hashlib.sha256(b''.join(digests)).hexdigest()[:16]}"
    else:
        revision = Path(
            str(cached_file(name_or_folder, "adapter_config.json" if base else "config.json"))
        ).parent.name
    return f"{revision} on {model_revision(base)}" if base else revision


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _choose_device(wanted: Any) -> torch.device:
    gpu = torch.accelerator.current_accelerator(check_available=True)
    available = ["cpu"]
    if gpu is not None:
        available += [gpu.type, *(f"{gpu.type}:{index}" for index in range(torch.accelerator.device_count()))]
    if wanted and str(wanted) not in (*available, "cpu:0"):
        raise InputError(f"there is no device {str(wanted)!r}: choose from {', '.join(available)}")
    if not wanted and gpu is not None and gpu.type == "mps":
        try:
            torch.ones(1, device=gpu).item()
        except RuntimeError:  # a Mac in a virtual machine reports a GPU on which nothing can be allocated
            gpu = None
    return torch.device(wanted or gpu or "cpu")


def _load(name_or_folder: str, dtype: Any) -> tuple[Any, Any]:
    _check_folder(name_or_folder)
    if not (base := base_model_of(name_or_folder)):
        return _load_model(name_or_folder, dtype), _load_tokenizer(name_or_folder)
    try:
        _check_folder(base)
        model = _load_model(base, dtype)
    except (OSError, InputError) as error:
        raise InputError(f"its base model is {base!r}: {error}") from error
    tokenizer = _load_tokenizer(name_or_folder if get_tokenizer_config(name_or_folder) else base)
    return with_adapter(model, name_or_folder, len(tokenizer)), tokenizer


def _check_folder(name_or_folder: str) -> None:
    path = Path(name_or_folder)
    if not path.is_dir() and (path.is_file() or path.is_absolute() or name_or_folder.startswith(".")):
        raise InputError("there is no such folder")


def _load_model(name_or_folder: str, dtype: Any) -> Any:
    config = AutoConfig.from_pretrained(name_or_folder, trust_remote_code=False)
    family: Any = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    known = (
        MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING if config.is_encoder_decoder else MODEL_FOR_CAUSAL_LM_MAPPING
    )
    if type(config) not in known:
        raise InputError(f"a {config.model_type} model does not generate text from text")
    model, report = family.from_pretrained(name_or_folder, dtype=dtype, output_loading_info=True)
    if missing := report["missing_keys"]:
        raise InputError(f"it lacks weights that generation needs, such as {min(missing)}")
    return model


def _load_tokenizer(name_or_folder: str) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(name_or_folder, trust_remote_code=False)
    # Without its files, transformers builds a tokenizer of special tokens and at most a word boundary.
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) <= 1:
        raise InputError("it has no tokenizer files")
    return tokenizer
