"""`sample` and `extend` for a vLLM engine."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from sbs_decode.errors import ChangedModelError, InputError
from sbs_decode.hf.digests import combine, input_digests
from sbs_decode.hf.extending import sizes_after
from sbs_decode.hf.generate.prompts import with_turn_ends
from sbs_decode.hf.limits import warn_of_default_limit
from sbs_decode.hf.recorded import SELECTION, without_search_arguments
from sbs_decode.samples import Samples
from sbs_decode.search.checks import check_count, check_k
from sbs_decode.search.distinct import Selection, recorded_selection
from sbs_decode.search.noise import Seed, resolve_seed, root_keys
from sbs_decode.strategies.rounds.batch import Batch
from sbs_decode.text.decoding import TextDecoder
from sbs_decode.text.inputs import encode_inputs
from sbs_decode.vllm.continuing import Continuer
from sbs_decode.vllm.engine import VLLM
from sbs_decode.vllm.settings import settings_in_force


def sample(engine: VLLM, inputs: Any = None, **arguments: Any) -> Samples:
    """With a `VLLM` as the model, `inputs` is a list of texts, of lists of token ids or of conversations.
    The settings are `temperature`, `top_k`, `max_new_tokens`, `eos_token_id` and `stop_strings`, and the
    tokenizer is the engine's. If the engine fails, an `UnfinishedError` keeps what was drawn.
    """
    return new_batch(engine, inputs, **arguments).run()


def new_batch(
    engine: VLLM, inputs: Any, k: int | None = None, seed: Seed = None, repeats: int = 1, **arguments: Any
) -> Batch:
    """The searches of a call of `sample`, ready to run."""
    if k is None:
        raise InputError("say how many sequences to draw: pass `k`")
    check_k(k)
    check_count("repeats", repeats)
    selection = Selection(*(arguments.pop(name, None) for name in SELECTION))
    call = _Call(engine, inputs, arguments)
    return call.batch(resolve_seed(seed), repeats, [k] * (len(call.prompts) * repeats), selection)


def extend(engine: VLLM, samples: Samples, inputs: Any = None, *, n: Any, **arguments: Any) -> Samples:
    """With a `VLLM` as the model, only the new rows are generated. They have the distribution that asking
    for k + n at once would give them, but are not the same rows.
    """
    draws, recorded = samples.draws or samples, samples.settings
    if draws.token_log_residuals is None:
        raise InputError("vLLM can extend only a result of `sample` that was drawn from vLLM")
    sizes, selection = sizes_after(samples, n), recorded_selection(recorded, arguments)
    settings = without_search_arguments(samples, recorded)
    call = _Call(engine, inputs, settings | without_search_arguments(samples, arguments))
    origins = call.origins.repeat_interleave(recorded["repeats"])
    if call.settings != settings or not origins.equal(draws["inputs_digest"].cpu()):
        raise ChangedModelError
    return call.batch(recorded["seed"], recorded["repeats"], sizes, selection, draws.to("cpu")).run()


class _Call:
    """The prompts and the distribution of one call."""

    def __init__(self, engine: VLLM, inputs: Any, arguments: dict[str, Any]) -> None:
        self.engine, self.tokenizer = engine, arguments.pop("tokenizer", None) or engine.tokenizer
        inputs = arguments.pop("input_ids", None) if inputs is None else inputs
        attention_mask = arguments.pop("attention_mask", None)
        if isinstance(inputs, Mapping) and "input_ids" in inputs:
            inputs, attention_mask = inputs["input_ids"], inputs.get("attention_mask", attention_mask)
        self.prompts, ends = encode_inputs(engine.tokenizer, inputs, attention_mask)
        self.settings = settings_in_force(engine, with_turn_ends(arguments, engine.generation_config, ends))
        sources = (SimpleNamespace(**arguments), arguments.get("generation_config"), engine.generation_config)
        self.has_default_limit = not any(getattr(each, "max_new_tokens", None) for each in sources)
        engine.check_prompts(self.prompts, self.settings["max_new_tokens"])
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
        settings = {"strategy": "stochastic_beam", "seed": seed, "repeats": repeats, **self.settings}
        keys = earlier["root_keys"] if earlier else root_keys(seed, len(self.prompts), repeats, self.digests)
        keys = keys.flatten()
        decoder, width = TextDecoder(self.tokenizer, settings), max(map(len, self.prompts))
        pad_token_id = settings["pad_token_id"]

        def finish(draws: Samples, searches: list[int]) -> Samples:
            inputs = torch.tensor(searches) // repeats
            draws = replace(
                draws,
                root_keys=keys[searches],
                input_keys=None if earlier is None else earlier.input_keys,
                inputs_digest=self.origins[inputs],
                max_length=torch.full_like(inputs, settings["max_new_tokens"]),
                vocab_size=torch.full_like(inputs, self.engine.vocab_size),
            )
            prompts = [([pad_token_id] * width + self.prompts[index])[-width:] for index in inputs]
            samples = Samples.from_draw(draws, torch.tensor(prompts), pad_token_id, settings).by_key()
            if self.has_default_limit and samples.truncated.any():
                warn_of_default_limit(settings["max_new_tokens"])
            return samples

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
            self.engine.in_use,
        )
