"""Image-to-text and speech architectures, shrunk, with inputs that they accept."""

from itertools import product

import torch
from tiny_models import VOCAB_SIZE, tiny_model
from transformers import AutoConfig, AutoModelForImageTextToText, AutoModelForSpeechSeq2Seq

MEDIA_TOKEN = VOCAB_SIZE - 1
UNUSED_TOKENS = [0, *range(VOCAB_SIZE - 4, VOCAB_SIZE)]
"""Tokens that stand for an image or a sound, which a model must not generate."""

_VISION = {"image_size": 8, "patch_size": 4, "depth": 1, "out_hidden_size": 32, "projection_dim": 32}
_PARTS = {
    "vision_config": _VISION,
    "qformer_config": {"encoder_hidden_size": 32},
    "text_config": {"encoder_hidden_size": 32, "sep_token_id": 1},
}
_TOP = {"num_query_tokens": 4, "mm_tokens_per_image": 4, "conv_channels": 16, "max_source_positions": 10}


def tiny_media_model(model_type, auto_class):
    """A model and a batch of two inputs, or an error if none of the usual kinds of input fits it."""
    default = AutoConfig.for_model(model_type)
    overrides = {name: value for name, value in _TOP.items() if hasattr(default, name)}
    for part, values in _PARTS.items():
        if (config := getattr(default, part, None)) is not None:
            overrides[part] = {name: value for name, value in values.items() if hasattr(config, name)}
            if (
                "mrope_section" in (rope := getattr(config, "rope_parameters", None) or {})
                or "_vl" in model_type
            ):
                overrides[part] |= {"rope_parameters": rope | {"mrope_section": [1, 1, 2]}} if rope else {}
    for name in vars(default):
        if name.endswith(("_token_id", "_token_index")) and name.startswith(
            ("image", "audio", "video", "vision")
        ):
            is_placeholder = name.split("_token")[0] in ("image", "audio")
            overrides[name] = MEDIA_TOKEN if is_placeholder else MEDIA_TOKEN - 1 - ("end" in name)
    model = tiny_model(model_type, auto_class, **overrides)

    error = None
    for media, prompt in product(_media(auto_class), _prompts()):
        for inputs in (media | prompt, media | prompt | _token_types(prompt)):
            try:
                outputs = [_first_logits(model, inputs), _first_logits(model, _with_other_media(inputs))]
            except Exception as caught:
                error = error or caught
                continue
            if not torch.allclose(*outputs):
                return model, inputs
    raise ValueError(f"no usual input fits: {error!r}")


def captioner(model_type):
    return tiny_media_model(model_type, AutoModelForImageTextToText)


def _media(auto_class):
    def randn(*shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(0))

    if auto_class is AutoModelForSpeechSeq2Seq:
        shapes = [(2, 80, 20), (2, 128, 20), (2, 20, 80), (2, 20, 128), (2, 20, 160)]
        return [*({"input_features": randn(*shape)} for shape in shapes), {"input_values": randn(2, 2000)}]
    grid, sizes = torch.tensor([[1, 4, 4]] * 2), torch.tensor([[8, 8]] * 2)
    return [
        {"pixel_values": randn(2, 3, 8, 8)},
        {"pixel_values": randn(2, 3, 8, 8), "image_sizes": sizes},
        {"pixel_values": randn(2, 3, 8, 8), "qformer_input_ids": torch.tensor([[3, 4], [5, 6]])},
        {"pixel_values": randn(2, 1, 3, 8, 8)},
        *({"pixel_values": randn(32, width), "image_grid_thw": grid} for width in (48, 96)),
    ]


def _prompts():
    yield {}
    for count in (4, 1, 2, 3, 5, 0, 16):
        ids = torch.tensor([[2, *[MEDIA_TOKEN] * count, 5, 6], [2, *[MEDIA_TOKEN] * count, 7, 9]])
        yield {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _token_types(prompt):
    return {"mm_token_type_ids": (prompt["input_ids"] == MEDIA_TOKEN).int()} if prompt else {}


def _with_other_media(inputs):
    return {name: value.flip(0) if value.is_floating_point() else value for name, value in inputs.items()}


def _first_logits(model, inputs):
    inputs = {name: value.clone() for name, value in inputs.items()}
    return model.generate(
        **inputs, max_new_tokens=2, output_logits=True, return_dict_in_generate=True
    ).logits[0]
