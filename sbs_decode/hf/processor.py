"""A logits processor that turns stock beam search into stochastic beam search."""

import math

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor

from sbs_decode.errors import InputError, UndefinedDistributionError, UnsupportedError
from sbs_decode.hf import compat
from sbs_decode.hf.digests import input_digests
from sbs_decode.hf.generate.settings import WARPERS
from sbs_decode.search.beam import select
from sbs_decode.search.checks import check_count, check_temperature
from sbs_decode.search.devices import float64_device
from sbs_decode.search.gumbel import Nodes
from sbs_decode.search.noise import Seed, root_keys
from sbs_decode.search.step import Step
from sbs_decode.search.vocabulary import NextTokens


class StochasticBeamLogitsProcessor(LogitsProcessor):
    """Makes stock beam search draw a sample without replacement, the one `sample` draws from this seed.

    Each score becomes G(child) - G(parent), so that the sums which beam search ranks are the Gumbels,
    less that of the root. Pass the same `num_beams` to `generate`, with `length_penalty=0.0`, and put
    this processor last.
    """

    # Set at the first step of each call of `generate`, and at each step for the next.
    _prompt_length: int
    _prefixes: Tensor
    _step: Step

    def __init__(self, num_beams: int, temperature: float = 1.0, seed: Seed = None) -> None:
        check_count("num_beams", num_beams)
        check_temperature(temperature)
        self.num_beams = num_beams
        self.temperature = temperature
        self.seed = seed
        self._config: GenerationConfig | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        # transformers shows a processor neither the settings nor the inputs, and the draws depend on both.
        if (call := compat.running_generate()) is None:
            raise UnsupportedError(
                "StochasticBeamLogitsProcessor works only inside `generate`, under stock beam search"
            )
        is_first_step = call.config is not self._config  # `generate` copies its config on every call
        if is_first_step:
            self._check_use(call)
            self._config, self._prompt_length = call.config, input_ids.shape[1]
        device = float64_device(scores.device)
        prefixes = input_ids[:, self._prompt_length :].to(device).unflatten(0, (-1, self.num_beams))
        if is_first_step:  # beam search starts with copies of the prompt, and lets only the first count
            noise_keys = root_keys(
                self.seed, len(prefixes), digests=input_digests(call.arguments, len(prefixes))
            )
            beam = Nodes.roots(noise_keys.to(device), self.num_beams)
        else:
            beam = self._survivors(prefixes, call.config)

        slots = torch.arange(len(scores), device=device).view_as(beam.noise_keys)
        next_tokens = NextTokens(scores, slots.where(beam.gumbels > -math.inf, -1), self.temperature)
        self._check_defined(next_tokens, prefixes.shape[2])
        self._prefixes, self._step = prefixes, select(beam, next_tokens)

        survivors, parents, tokens, *_ = self._step
        gains = (survivors.gumbels - beam.gumbels.gather(1, parents)).nan_to_num(
            nan=-math.inf, neginf=-math.inf
        )
        places = (parents * scores.shape[1] + tokens).to(scores.device)
        ranked = scores.new_full((len(prefixes), self.num_beams * scores.shape[1]), -math.inf)
        return ranked.scatter_reduce_(1, places, gains.to(scores.dtype).to(scores.device), "amax").view_as(
            scores
        )

    def _survivors(self, prefixes: Tensor, config: GenerationConfig) -> Nodes:
        """Find the rows that beam search kept among the survivors of the last step."""
        survivors, parents, tokens, *_ = self._step
        selected = torch.cat([self._prefixes.take_along_dim(parents[..., None], 1), tokens[..., None]], 2)
        matches = (prefixes[:, :, None] == selected[:, None]).all(-1) & (survivors.gumbels > -math.inf)[
            :, None
        ]
        # Short of candidates, beam search fills up with impossible rows, finished ones and copies.
        matches &= matches.cumsum(1) == 1
        eos = torch.as_tensor([] if config.eos_token_id is None else config.eos_token_id).to(prefixes)
        is_idle = ~matches.any(-1) | torch.isin(prefixes[..., -1], eos)
        return survivors.gather(matches.int().argmax(-1)).emptied(is_idle)

    def _check_defined(self, next_tokens: NextTokens, depth: int) -> None:
        rows, _, largest_logits, _ = next_tokens.predictions()
        if (undefined := (rows >= 0) & ~largest_logits.isfinite()).any():
            raise UndefinedDistributionError(
                int(undefined.any(1).int().argmax()),
                f"has no next-token distribution at step {depth}: "
                "every token is masked, or the logits hold NaN or +inf",
            )

    def _check_use(self, call: compat.RunningGenerate) -> None:
        model, config, processors, _ = call
        is_beam = self.num_beams > 1
        defaults = compat.default_settings() | model.generation_config.to_diff_dict()
        in_force = {"temperature": self.temperature, "top_k": 0, "top_p": 1.0}
        ignored = [
            name
            for name in WARPERS
            if getattr(config, name) not in (None, defaults.get(name), in_force.get(name))
        ]
        requirements = {
            f"num_beams={self.num_beams}, as it was given": config.num_beams == self.num_beams,
            "do_sample=False, since it adds the noise itself": not config.do_sample,
            "length_penalty=0.0, or lengths would reorder the draws": config.length_penalty == 0
            or not is_beam,
            "early_stopping=False, or short sequences would be favoured": config.early_stopping is not True,
            f"no {' or '.join(ignored)}, which beam search ignores: give the processor its temperature, "
            "and put warpers before it": not ignored,
            "no repetition or decay penalty, which beam search applies to other values than sampling does": (
                config.repetition_penalty in (None, 1.0)
                and config.encoder_repetition_penalty in (None, 1.0)
                and config.exponential_decay_length_penalty is None
            ),
            "it as the last logits processor, with renormalize_logits=False": processors[-1] is self,
        }
        for requirement, is_met in requirements.items():
            if not is_met:
                raise InputError(
                    f"StochasticBeamLogitsProcessor needs generate to be called with {requirement}"
                )
