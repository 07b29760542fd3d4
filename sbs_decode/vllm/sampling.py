"""`sample` and `extend` for a vLLM engine."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

import torch

from sbs_decode.container.batching import check_one_limit
from sbs_decode.core.checks import check_count, check_k, counts_per_input
from sbs_decode.core.noise import Seed, resolve_seed, root_keys
from sbs_decode.errors import ChangedModelError, InputError, UnfinishedError
from sbs_decode.hf.digests import combine, input_digests
from sbs_decode.hf.extending import check_can_extend
from sbs_decode.hf.limits import warn_of_default_limit
from sbs_decode.samples import Samples
from sbs_decode.strategies.continuing import widths_after
from sbs_decode.strategies.distinct import Accept, DistinctBy, Selection, recorded_selection
from sbs_decode.strategies.rounds.batch import Batch
from sbs_decode.text.decoding import TextDecoder
from sbs_decode.vllm.backend import check_log_prob_mode
from sbs_decode.vllm.continuing import Continuer
from sbs_decode.vllm.engine import VLLM
from sbs_decode.vllm.prompts import encode_prompts, left_padded
from sbs_decode.vllm.settings import settings_in_force

T = TypeVar("T")

_SELECTION = ("distinct_by", "accept", "max_draws")


def sample(
    engine: VLLM,
    inputs: Any = None,
    *,
    k: int | None = None,
    seed: Seed = None,
    repeats: int = 1,
    strategy: str = "stochastic_beam",
    distinct_by: DistinctBy | None = None,
    accept: Accept | None = None,
    max_draws: int | None = None,
    **arguments: Any,
) -> Samples:
    """With a `VLLM` as the model, `inputs` is a list of texts, of lists of token ids or of conversations.
    The settings are `temperature`, `top_k`, `max_new_tokens`, `eos_token_id` and `stop_strings`, and the
    tokenizer is the engine's. If the engine fails, an `UnfinishedError` keeps what was drawn.
    """
    if k is None:
        raise InputError("say how many sequences to draw: pass `k`")
    check_k(k)
    check_count("repeats", repeats)
    call = _Call(
        engine, inputs, arguments | ({} if strategy == "stochastic_beam" else {"strategy": strategy})
    )
    sizes = [k] * (len(call.prompts) * repeats)
    batch = call.batch(resolve_seed(seed), repeats, sizes, Selection(distinct_by, accept, max_draws))
    samples = _probed(engine, batch.run)
    if call.has_default_limit and samples.truncated.any():
        warn_of_default_limit(call.settings["max_new_tokens"])
    return samples


def sample_each(
    engine: VLLM, inputs: Any, report: Callable[[int, Samples], None], k: int, seed: Seed, **arguments: Any
) -> None:
    """As `sample`, but call `report` with each input's index and sample as soon as it is done."""
    check_k(k)
    selection = Selection(*(arguments.pop(name, None) for name in _SELECTION))
    call = _Call(engine, inputs, arguments)
    _probed(
        engine,
        partial(call.batch(resolve_seed(seed), 1, [k] * len(call.prompts), selection).run_each, report),
    )


def extend(engine: VLLM, samples: Samples, inputs: Any = None, *, n: Any, **arguments: Any) -> Samples:
    """With a `VLLM` as the model, only the new rows are generated. They have the distribution that asking
    for k + n at once would give them, but are not the same rows.
    """
    draws, recorded = samples.draws or samples, samples.settings
    if draws.token_log_residuals is None:
        raise InputError("vLLM can extend only a result of `sample` that was drawn from vLLM")
    check_can_extend(samples)
    check_one_limit(samples)
    counts = counts_per_input("n", n, len(samples.valid), least=int(samples is draws and isinstance(n, int)))
    selection = recorded_selection(samples, arguments)
    search = {name: recorded[name] for name in ("seed", "repeats", "strategy")} | {
        "k": samples.valid.shape[1]
    }
    for name, value in search.items():
        if arguments.get(name) not in (None, value):
            raise InputError(f"the sample was drawn with {name}={value!r}, which cannot change: leave it out")

    def generation_settings(settings: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in settings.items() if name not in (*search, *_SELECTION)}

    call = _Call(engine, inputs, generation_settings(recorded | arguments))
    origins = call.origins.repeat_interleave(recorded["repeats"])
    if call.settings != generation_settings(recorded) or not origins.equal(draws["inputs_digest"].cpu()):
        raise ChangedModelError
    sizes = widths_after(samples, counts)
    return _probed(
        engine, call.batch(recorded["seed"], recorded["repeats"], sizes, selection, draws.to("cpu")).run
    )


class _Call:
    """The prompts and the distribution of one call."""

    def __init__(self, engine: VLLM, inputs: Any, arguments: dict[str, Any]) -> None:
        self.engine, self.tokenizer = engine, arguments.pop("tokenizer", None) or engine.tokenizer
        inputs = arguments.pop("input_ids", None) if inputs is None else inputs
        attention_mask = arguments.pop("attention_mask", None)
        self.settings = settings_in_force(engine, arguments)
        sources = (SimpleNamespace(**arguments), arguments.get("generation_config"), engine.generation_config)
        self.has_default_limit = not any(getattr(each, "max_new_tokens", None) for each in sources)
        self.prompts = encode_prompts(engine, inputs, attention_mask, self.settings["max_new_tokens"])
        self.digests = [input_digests({"input_ids": torch.tensor([ids])}, 1)[0] for ids in self.prompts]
        self.origins = torch.tensor(self.digests) ^ combine([engine.backend.model.encode()])

    def batch(
        self,
        seed: int | list[int] | None,
        repeats: int,
        sizes: Sequence[int],
        selection: Selection,
        earlier: Samples | None = None,
    ) -> Batch:
        settings: dict[str, Any] = {"strategy": "stochastic_beam", "seed": seed, "repeats": repeats}
        settings |= self.settings
        keys = (
            root_keys(seed, len(self.prompts), repeats, self.digests).flatten()
            if earlier is None
            else earlier["root_keys"]
        )
        decoder, width = TextDecoder(self.tokenizer, settings), max(map(len, self.prompts))

        def finish(draws: Samples, searches: list[int]) -> Samples:
            inputs = torch.tensor(searches) // repeats
            draws = replace(
                draws,
                root_keys=keys[searches],
                inputs_digest=self.origins[inputs],
                max_length=torch.full_like(inputs, settings["max_new_tokens"]),
                vocab_size=torch.full_like(inputs, self.engine.vocab_size),
            )
            prompts = left_padded([self.prompts[index] for index in inputs], width, settings["pad_token_id"])
            return Samples.from_draw(draws, prompts, settings["pad_token_id"], settings).by_key()

        return Batch(
            Continuer(self.engine, self.prompts, settings),
            keys.tolist(),
            sizes,
            self.engine.concurrency,
            repeats,
            earlier,
            selection,
            lambda index, tokens: decoder(self.prompts[index], tokens),
            finish,
        )


def _probed(engine: VLLM, run: Callable[[], T]) -> T:
    """Probe first, since the server may have been started again with other flags."""
    with engine.backend.in_use():
        check_log_prob_mode(engine.backend.generate)
        try:
            return run()
        except UnfinishedError as error:
            error.resume = partial(_probed, engine, run)
            raise
