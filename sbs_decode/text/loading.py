"""Load a text model and its tokenizer, refusing those that would load and then give nonsense."""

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

from sbs_decode.errors import InputError


def load_pretrained(name_or_folder: str, device: Any = None, dtype: Any = None) -> tuple[Any, Any]:
    """The model and the tokenizer. The default is the GPU in the checkpoint's dtype, or a CPU in float32."""
    device = _choose_device(device)
    try:
        model = _load_model(name_or_folder, dtype or ("float32" if device.type == "cpu" else "auto"))
        tokenizer = _load_tokenizer(name_or_folder)
    except (ImportError, OSError, ValueError, SafetensorError) as error:
        raise InputError(f"cannot load the model {name_or_folder!r}: {error}") from error
    return model.to(device), tokenizer


def _choose_device(wanted: Any) -> torch.device:
    gpu = torch.accelerator.current_accelerator(check_available=True)
    available = ["cpu"]
    if gpu is not None:
        available += [gpu.type, *(f"{gpu.type}:{index}" for index in range(torch.accelerator.device_count()))]
    if wanted and str(wanted) not in (*available, "cpu:0"):
        raise InputError(f"there is no device {str(wanted)!r}: choose from {', '.join(available)}")
    return torch.device(wanted or gpu or "cpu")


def _load_model(name_or_folder: str, dtype: Any) -> Any:
    path = Path(name_or_folder)
    if not path.is_dir() and (path.is_file() or path.is_absolute() or name_or_folder.startswith(".")):
        raise InputError("there is no such folder")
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
