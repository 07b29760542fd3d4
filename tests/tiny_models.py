"""Any transformers architecture, shrunk and given random weights."""

import inspect

import torch
from toys import EOS
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig

from sbs_decode.hf import foreign

# The hooks in this file and the stand-in device leave a model on its fast paths, as a library's code does.
foreign._LIBRARIES |= {__name__, "stand_in"}

VOCAB_SIZE = 48
TOKENS = {"pad_token_id": 0, "eos_token_id": EOS, "bos_token_id": 2, "decoder_start_token_id": 2}
_MAX_PARAMETERS = 20_000_000

# Each value goes to those of its names that a config has.
_SIZES = [
    (VOCAB_SIZE, "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input"),
    (VOCAB_SIZE, "unpadded_vocab_size"),
    (32, "hidden_size d_model n_embd embed_dim emb_dim embedding_size embedding_dim word_embed_proj_dim"),
    (32, "lru_width attention_hidden_size input_embedding_size output_embedding_size mamba_d_inner"),
    (32, "intermediate_size ffn_dim d_ff n_inner d_inner dff dim_ff ffn_hidden_size feed_forward_size"),
    (32, "hidden_size_global encoder_ffn_dim decoder_ffn_dim dense_intermediate_size intermediate_size_mlp"),
    (16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (16, "expert_ffn_hidden_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank"),
    (2, "encoder_layers decoder_layers num_encoder_layers num_decoder_layers"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads linear_num_value_heads"),
    (4, "encoder_attention_heads decoder_attention_heads num_encoder_attention_heads"),
    (4, "num_decoder_attention_heads linear_num_key_heads linear_num_heads"),
    (32, "index_n_heads"),  # with few, the scores that pick the keys tie at 0
    (2, "num_key_value_heads num_kv_heads"),
    (8, "head_dim d_kv d_head dim_head kv_channels global_head_dim qk_nope_head_dim qk_rope_head_dim"),
    (8, "v_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input"),
    (8, "state_size mamba_d_state ssm_state_size mamba_n_heads mamba_num_heads mamba_head_dim mamba_d_head"),
    (8, "mamba_chunk_size chunk_size"),
    (16, "index_head_dim index_topk"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim"),
    (2, "num_experts_per_tok moe_k moe_topk top_k_experts"),
    (1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace"),
    (128, "max_position_embeddings n_positions expert_capacity"),
]
# Linear layers of this width take the fast paths.
WIDE = {
    name: 256 for size, names in _SIZES if size == 32 for name in names.split() if name != "index_n_heads"
}
WIDE |= dict.fromkeys(["head_dim", "d_kv", "d_head", "dim_head", "kv_channels", "global_head_dim"], 64)
UNGROUPED = {"num_key_value_heads": 4, "num_kv_heads": 4}
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_WINDOWS = (
    "sliding_window",
    "sliding_window_size",
    "window_size",
    "attention_window_size",
    "attention_chunk_size",
)

# What the rules above get wrong.
_HYBRID = {"attn_layer_period": 2, "attn_layer_offset": 1}
_SPEECH = {"encoder_config": {"hidden_dim": 32}, "projector_config": {"encoder_hidden_size": 32}}
_INDEXER = {f"indexer_{name}": 2 for name in ("n_heads", "compress_ratio")}
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "encoder-decoder": {"decoder": {"is_decoder": True, "add_cross_attention": True}},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granite_speech": _SPEECH,
    "granite_speech_plus": _SPEECH,
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": _HYBRID,
    "lfm2": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2, "full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": _INDEXER | {"indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 128},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"], "attention_head_size": 8},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attention_hidden_size": 64,
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    },
    "zaya": {"num_experts_per_tok": 1},
}
_SPECIAL["qwen4_exp"] = {"text_config": _SPECIAL["qwen4_exp_text"]}


def tiny_model(
    model_type, auto_class=AutoModelForCausalLM, attn_implementation=None, sizes=None, **overrides
):
    """A model whose every weight matters, so that a wrong cache or position changes its scores.

    `sizes` replace the usual ones wherever a config has them.
    """
    default = AutoConfig.for_model(model_type)
    overrides = _SPECIAL.get(model_type, {}) | overrides
    if auto_class is AutoModelForCausalLM and hasattr(default, "is_decoder"):
        overrides = {"is_decoder": True} | overrides
    config = type(default)(**_shrunk(default, overrides, sizes or {}))
    with torch.device("meta"):
        if (size := auto_class.from_config(config).num_parameters()) > _MAX_PARAMETERS:
            raise ValueError(f"still has {size} parameters")

    torch.manual_seed(0)
    model = auto_class.from_config(
        config, dtype=torch.float32, attn_implementation=attn_implementation
    ).eval()
    for weight in model.parameters():
        if weight.is_floating_point():
            scale = weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.1
            weight.data += scale * torch.randn_like(weight)
    if (head := model.get_output_embeddings()) is not None:
        head.register_forward_hook(_avoid_padding)
    model.generation_config = GenerationConfig(**TOKENS)
    return model


def observe(module, hook, before=False, **options):
    """Register a hook that takes the model off none of its fast paths."""
    register, hooks = module.register_forward_pre_hook if before else module.register_forward_hook, [hook]
    return register(lambda *arguments: hooks[0](*arguments), **options)


def _avoid_padding(head, inputs, logits):
    """Trained models never emit a pad token, and some would skip it when they count positions."""
    logits[..., 0] -= 30


def _shrunk(default, overrides, own_sizes):
    """Arguments for a small config of the same class."""
    accepted = inspect.signature(type(default).__init__).parameters
    values = {name: value for name, value in vars(default).items() if name in accepted}
    sizes = {name: size for size, names in _SIZES for name in names.split()} | own_sizes | TOKENS
    sizes |= {name: 4 for name in _WINDOWS if values.get(name)}
    if "kv_lora_rank" in values:
        sizes["num_key_value_heads"] = 4
    arguments = {name: size for name, size in sizes.items() if name in values}

    depth = next((values[name] for name in _LAYER_COUNTS if values.get(name)), None)
    per_layer = {
        name: value
        for name, value in values.items()
        if isinstance(value, list | tuple) and len(value) == depth
    }
    kept = _one_layer_of_each_kind(per_layer.values())
    arguments |= {name: len(kept) for name in _LAYER_COUNTS if name in values}
    arguments |= {name: [value[index] for index in kept] for name, value in per_layer.items()}

    nested = {name: value for name, value in values.items() if isinstance(value, PreTrainedConfig)}
    for name, config in nested.items():
        arguments[name] = type(config)(**_shrunk(config, overrides.get(name, {}), own_sizes))
    return arguments | {name: value for name, value in overrides.items() if name not in nested}


def _one_layer_of_each_kind(per_layer_settings):
    first_of_kind = {}
    for index, kind in enumerate(zip(*per_layer_settings, strict=True)):
        first_of_kind.setdefault(repr(kind), index)
    return [*first_of_kind.values()][:4] if len(first_of_kind) > 1 else [0, 1]


def random_prompts(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(3, VOCAB_SIZE - 8, (length,), generator=generator).tolist() for length in lengths]
