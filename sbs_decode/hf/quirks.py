"""What is special about particular architectures. scripts/sweep_architectures.py finds most of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class Quirks(NamedTuple):
    ignores_padding: bool | None = None
    """By default a model is taken to ignore left padding if, and only if, it takes `position_ids`."""
    min_transformers: tuple[int, int] = (0, 0)
    """Older versions have faults of their own in its masks, positions or cache reordering."""
    can_cache: bool = True
    can_clone: bool = True
    can_teacher_force: bool = True
    """False if one pass over a sequence scores it otherwise than decoding does."""
    has_gradient_in_eval: bool = True
    ignores_attention_name: bool = False
    """True if it uses the name of its attention function in no way that changes its scores."""
    embeds_cache_length: bool = False
    """True if its decoder reads the cache's length only to give it to `embed_positions`."""
    reorder_cache: Callable[[Any, Tensor], None] | None = None
    loops_over_audio: Callable[[Any], bool] = lambda model: False
    needs_own_loop: Callable[[Any, dict[str, Any]], bool] = lambda model, arguments: False
    """Whether, with these arguments, its `generate` needs more from the decoding loop than tokens."""


def _reorder_rnn_state(cache: Any, rows: Tensor) -> None:
    layers = cache.rnn_state.items()
    cache.rnn_state = {
        index: tuple(state[rows.to(state.device)] for state in states) for index, states in layers
    }


def _reorder_linear_cache(cache: Any, rows: Tensor) -> None:
    cache.reorder_cache(rows)
    if hasattr(cache, "linear_cache"):
        cache.linear_cache = [
            state[rows.to(state.device)] if len(state) else state for state in cache.linear_cache
        ]


def _speaks(model: Any, arguments: dict[str, Any]) -> bool:
    return hasattr(model, "vocoder") and arguments.get("generate_speech", True)


_QUIRKS = {
    "bart": Quirks(embeds_cache_length=True),
    "bloom": Quirks(ignores_padding=True),
    "cpmant": Quirks(can_teacher_force=False),
    "deepseek_v4": Quirks(min_transformers=(5, 27)),
    "doge": Quirks(min_transformers=(5, 27)),
    "falcon_mamba": Quirks(ignores_padding=True),
    "fsmt": Quirks(can_teacher_force=False),
    "git": Quirks(ignores_padding=False, min_transformers=(5, 27)),
    "gpt2": Quirks(ignores_attention_name=True),
    "m2m_100": Quirks(embeds_cache_length=True),
    "mamba": Quirks(ignores_padding=True),
    "mamba2": Quirks(ignores_padding=True),
    "marian": Quirks(embeds_cache_length=True),
    "mbart": Quirks(embeds_cache_length=True),
    "minimax": Quirks(reorder_cache=_reorder_linear_cache),  # its own reordering misses the linear layers
    "moshi": Quirks(can_teacher_force=False),
    "mpt": Quirks(ignores_padding=True),
    "paligemma": Quirks(can_teacher_force=False),  # it would take the whole sequence for its prompt
    "pegasus": Quirks(embeds_cache_length=True),
    "prophetnet": Quirks(can_teacher_force=False),
    "qwen4_exp": Quirks(min_transformers=(5, 27)),
    "qwen4_exp_text": Quirks(min_transformers=(5, 27)),
    "recurrent_gemma": Quirks(ignores_padding=False),
    "reformer": Quirks(ignores_padding=False, has_gradient_in_eval=False),
    # Its cached step mixes the rows of a batch, and it rescales its weights in place and notes that it has.
    "rwkv": Quirks(can_cache=False, can_clone=False),
    "seamless_m4t": Quirks(needs_own_loop=_speaks),
    "seamless_m4t_v2": Quirks(needs_own_loop=_speaks),
    "whisper": Quirks(
        ignores_attention_name=True, loops_over_audio=lambda model: hasattr(model, "generate_with_fallback")
    ),
    "xlm": Quirks(can_teacher_force=False),
    "xlnet": Quirks(can_teacher_force=False),
    "xlstm": Quirks(reorder_cache=_reorder_rnn_state),
    "zamba2": Quirks(can_teacher_force=False),  # only its pass over a sequence clamps the time step
}


_FUSED_LAYERS = {f"{name}DecoderLayer": name.lower() for name in ("Llama", "Mistral", "Qwen2", "Qwen3")}
_FUSED_LAYERS |= {f"{name}Block": name.lower() for name in ("T5", "MT5")}


def layer_family(module: Any) -> str | None:
    """Whose step a decoder layer takes, if it and its parts are transformers' own: "llama" or "t5"."""
    if (name := _FUSED_LAYERS.get(type(module).__name__)) is None or not getattr(module, "is_decoder", True):
        return None
    parts = [module, *(module.layer if name.endswith("t5") else (module.self_attn, module.mlp))]
    if {type(part).__module__ for part in parts} != {f"transformers.models.{name}.modeling_{name}"}:
        return None
    return "t5" if name.endswith("t5") else "llama"


def quirks(model: Any) -> Quirks:
    """Those of the model's architecture, or else of its text decoder's."""
    config = model.config
    parts = (getattr(config, name, None) for name in ("text_config", "decoder"))
    names = [getattr(each, "model_type", "") for each in (config, *parts)]
    return next((_QUIRKS[name] for name in names if name in _QUIRKS), Quirks())
