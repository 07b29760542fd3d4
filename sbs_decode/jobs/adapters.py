"""PEFT adapters that were saved without their base model."""

import json
import warnings
from pathlib import Path
from typing import Any

from transformers.utils import find_adapter_config_file

from sbs_decode.errors import InputError
from sbs_decode.extras import import_extra


def base_model_of(name_or_folder: str) -> str | None:
    """The name or folder of an adapter's base model, or None for a model with weights of its own."""
    folder = Path(name_or_folder)
    if any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin")):
        return None
    if (config := find_adapter_config_file(name_or_folder)) is None:
        return None
    base = json.loads(Path(config).read_bytes()).get("base_model_name_or_path")
    if not base or Path(base).resolve() == folder.resolve():
        raise InputError("its adapter_config.json names no base model in base_model_name_or_path")
    return base


def with_adapter(model: Any, name_or_folder: str, vocab_size: int) -> Any:
    """It is not merged into the weights, since half precision would round much of it away."""
    peft = import_extra("peft")
    if (folder := Path(name_or_folder)).is_dir() and not any(folder.glob("adapter_model.*")):
        raise InputError("it has no adapter_model.safetensors")  # PEFT would look for the folder on the Hub
    if vocab_size > model.get_input_embeddings().weight.shape[0]:  # it was trained with added tokens
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    with warnings.catch_warnings():
        # PEFT only warns of weights that it found no place or no value for.
        warnings.filterwarnings("error", ".*(missing|unexpected) adapter keys")
        try:
            return peft.PeftModel.from_pretrained(model, name_or_folder, torch_device="cpu").eval()
        except (RuntimeError, UserWarning) as error:
            raise InputError(f"the adapter does not fit its base model: {str(error)[:300]}") from error
