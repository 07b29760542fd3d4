"""Image-to-text and speech architectures, shrunk, with inputs that they accept."""

from itertools import product

import torch
from tiny_models import VOCAB_SIZE, tiny_model
from transformers import AutoConfig, AutoModelForImageTextToText, AutoModelForSpeechSeq2Seq, PreTrainedConfig

MEDIA_TOKEN = VOCAB_SIZE - 1
UNUSED_TOKENS = [0, *range(VOCAB_SIZE - 4, VOCAB_SIZE)]
"""Tokens that stand for an image or a sound, which a model must not generate."""

# Each value goes to those configs that have its name.
_ANYWHERE = {
    "image_size": 8,
    "patch_size": 4,
    "depth": 1,
    "out_hidden_size": 32,
    "projection_dim": 32,
    "projector_input_dim": 32,
    "vision_output_dim": 32,
    "encoder_hidden_size": 32,
    "deepstack_visual_indexes": [0],
    "fullatt_block_indexes": [0],
    "intermediate_layers_indices": [],
    "image_grid_pinpoints": [[8, 8]],
    "num_query_tokens": 4,
    "latent_query_num": 4,
    "mm_tokens_per_image": 4,
    "resampler_n_latents": 4,
    "conv_channels": 16,
    "max_source_positions": 10,
    "sep_token_id": 1,
    "speech_encoder_layers": 1,
    "speech_encoder_intermediate_size": 32,
}
_SPECIAL = {
    "mllama": {"text_config": {"cross_attention_layers": [1]}},
    "qwen2_5_vl": {"vision_config": {"window_size": 16}},
}


def tiny_media_model(model_type, auto_class):
    """A model and a batch of two inputs, or an error if none of the usual kinds of input fits it."""
    default = AutoConfig.for_model(model_type)
    overrides = _overrides(default, _SPECIAL.get(model_type, {}))
    if model_type.startswith(("qwen", "glm", "cosmos", "paddle")) and "text_config" in overrides:
        rope = {"mrope_section": [1, 1, 2], "partial_rotary_factor": 1.0}
        overrides["text_config"]["rope_parameters"] = (default.text_config.rope_parameters or {}) | rope
    model = tiny_model(model_type, auto_class, **overrides)

    errors = set()
    for media, prompt in product(_media(auto_class), _prompts()):
        for inputs in (media | prompt | _token_types(prompt), media | prompt):
            try:
                outputs = [_first_logits(model, inputs), _first_logits(model, _with_other_media(inputs))]
            except Exception as caught:
                errors.add(repr(caught)[:100])
                continue
            if not torch.allclose(*outputs):
                return tiny_model(model_type, auto_class, **overrides), inputs  # `generate` may leave state
    raise ValueError(f"no usual input fits: {sorted(errors)}")


def captioner(model_type):
    return tiny_media_model(model_type, AutoModelForImageTextToText)


def _overrides(config, special):
    values = vars(config)
    overrides = {name: value for name, value in _ANYWHERE.items() if name in values}
    overrides |= {
        name: [overrides[name]] * 2 for name in ("image_size",) if isinstance(values.get(name), list | tuple)
    }
    for name, value in values.items():
        kind, is_token, _ = name.partition("_token_i")
        if isinstance(value, PreTrainedConfig):
            overrides[name] = _overrides(value, special.get(name, {}))
        elif is_token and kind.startswith(("image", "audio", "video", "vision")):
            overrides[name] = MEDIA_TOKEN - (
                0 if kind in ("image", "audio") else 3 if "end" in kind else 1 + ("start" in kind)
            )
    return special | overrides


def _media(auto_class):
    def randn(*shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(0))

    if auto_class is AutoModelForSpeechSeq2Seq:
        shapes = [(2, 80, 20), (2, 128, 20), (2, 20, 80), (2, 20, 128), (2, 20, 160)]
        features = [{"input_features": randn(*shape)} for shape in shapes]
        masks = ("attention_mask", "input_features_mask", "feature_attention_mask")
        masked = [each | {name: torch.ones(2, 20, dtype=torch.long)} for each in features for name in masks]
        return [*features, *masked, {"input_values": randn(2, 2000)}]
    grid, sizes = torch.tensor([[1, 4, 4]] * 2), torch.tensor([[8, 8]] * 2)
    one = torch.ones(2, 1, 1, dtype=torch.long)
    return [
        {"pixel_values": randn(2, 3, 8, 8)},
        {"pixel_values": randn(2, 3, 8, 8), "image_sizes": sizes},
        {"pixel_values": randn(2, 3, 8, 8), "qformer_input_ids": torch.tensor([[3, 4], [5, 6]])},
        {"pixel_values": randn(2, 1, 3, 8, 8)},
        {"pixel_values": randn(2, 2, 3, 8, 8), "image_sizes": sizes},
        {
            "pixel_values": randn(2, 1, 4, 3, 8, 8),
            "aspect_ratio_ids": one[..., 0],
            "aspect_ratio_mask": one.expand(2, 1, 4),
        },
        {"flattened_patches": randn(2, 5, 770).abs()},
        *({"pixel_values": randn(32, width), "image_grid_thw": grid} for width in (48, 96)),
    ]


def _prompts():
    yield {}
    for count in (4, 1, 2, 3, 5, 0, 10, 11, 16):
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
