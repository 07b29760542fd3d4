"""A logits processor that turns stock beam search into stochastic beam search."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor

from sbs_decode.core.checks import check_count, check_temperature
from sbs_decode.core.devices import float64_device
from sbs_decode.core.gumbel import Nodes
from sbs_decode.core.noise import Seed, root_keys
from sbs_decode.core.vocabulary import NextTokens
from sbs_decode.errors import InputError

_IGNORED_BY_BEAM_SEARCH = (
    "temperature",
    "top_k",
    "top_p",
    "top_h",
    "min_p",
    "typical_p",
    "epsilon_cutoff",
    "eta_cutoff",
)


class StochasticBeamLogitsProcessor(LogitsProcessor):
    """Makes stock beam search draw a sample without replacement, the one `sample` draws from this seed.

    Each score becomes G(child) - G(parent), so that the sums which beam search ranks are the Gumbels,
    less that of the root. Pass the same `num_beams` to `generate`, with `length_penalty=0.0`, and put
    this processor last.
    """

    # Set at the first step of each call of `generate`, and at each step for the next.
    _prompt_length: int
    _prefixes: Tensor
    _children: Nodes
    _tokens: Tensor

    def __init__(self, num_beams: int, temperature: float = 1.0, seed: Seed = None) -> None:
        check_count("num_beams", num_beams)
        check_temperature(temperature)
        self.num_beams = num_beams
        self.temperature = temperature
        self.seed = seed
        self._config: GenerationConfig | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        device = float64_device(scores.device)
        model, config, processors = _calling_generate()
        is_first_step = config is not self._config  # `generate` copies its config on every call
        if is_first_step:
            self._check_use(model, config, processors)
            self._config, self._prompt_length = config, input_ids.shape[1]
        prefixes = input_ids[:, self._prompt_length :].to(device).unflatten(0, (-1, self.num_beams))
        nodes = self._roots(len(prefixes), device) if is_first_step else self._survivors(prefixes)

        next_tokens = NextTokens(scores, self.temperature, device)
        self._check_defined(next_tokens, nodes, prefixes)
        self._expand(nodes, next_tokens)
        self._prefixes = prefixes

        gains = (self._children.gumbels - nodes.gumbels[:, None]).nan_to_num(nan=-math.inf, neginf=-math.inf)
        padded = scores.new_full((len(scores), scores.shape[1] + next_tokens.block_size), -math.inf)
        padded.scatter_(1, self._tokens.to(scores.device), gains.to(scores.dtype).to(scores.device))
        return padded[:, : scores.shape[1]]

    def _roots(self, batch_size: int, device: torch.device) -> Nodes:
        # Beam search starts with copies of the prompt, and lets only the first count.
        roots = Nodes.roots(root_keys(self.seed, batch_size).to(device), self.num_beams)
        return Nodes(*(field.flatten() for field in roots))

    def _survivors(self, prefixes: Tensor) -> Nodes:
        """Find the rows that beam search kept among the children of the last step."""
        is_parent = (prefixes[:, :, None, :-1] == self._prefixes[:, None]).all(-1)
        first_rows = torch.arange(len(prefixes), device=prefixes.device)[:, None] * self.num_beams
        parents = (first_rows + is_parent.int().argmax(-1)).flatten()
        is_child = self._tokens[parents] == prefixes[..., -1].reshape(-1, 1)
        nodes = Nodes(*(field[parents, is_child.int().argmax(-1)] for field in self._children))
        # Short of candidates, beam search fills up with impossible rows and copies.
        is_copy = (prefixes[:, :, None] == prefixes[:, None]).all(-1).tril(-1).any(-1).flatten()
        return nodes.emptied(is_copy | ~is_child.any(-1))

    def _expand(self, nodes: Nodes, next_tokens: NextTokens) -> None:
        """Draw the children in each row's k best blocks. No other child can be among the k best."""
        rows = torch.arange(len(nodes.keys), device=nodes.keys.device).masked_fill(
            nodes.gumbels.isneginf(), -1
        )
        blocks = nodes.split(next_tokens.block_log_probs(rows))
        best = blocks.gumbels.topk(min(self.num_beams, blocks.gumbels.shape[1])).indices
        children = blocks.gather(best).split(next_tokens.log_probs_within(rows[:, None], best))
        self._children = Nodes(*(field.flatten(1) for field in children))
        offsets = torch.arange(next_tokens.block_size, device=best.device)
        self._tokens = (best[..., None] * next_tokens.block_size + offsets).flatten(1)

    def _check_defined(self, next_tokens: NextTokens, nodes: Nodes, prefixes: Tensor) -> None:
        undefined = ~next_tokens.is_defined & nodes.gumbels.isfinite()
        eos = self._config._eos_token_tensor  # type: ignore[union-attr]
        if eos is not None:  # finished rows can linger in a beam that is short of candidates
            undefined &= ~torch.isin(prefixes, eos.to(prefixes.device)).any(-1).flatten()
        if undefined.any():
            raise InputError(
                f"input {int(undefined.int().argmax()) // self.num_beams} has no next-token distribution at "
                f"step {prefixes.shape[-1]}: every token is masked, or the logits hold NaN or +inf"
            )

    def _check_use(self, model: Any, config: GenerationConfig, processors: list[Any]) -> None:
        is_beam = self.num_beams > 1
        shipped = config._get_default_generation_params() | model.generation_config.to_diff_dict()
        in_force = {"temperature": self.temperature, "top_k": 0, "top_p": 1.0}
        ignored = [
            name
            for name in _IGNORED_BY_BEAM_SEARCH
            if getattr(config, name) not in (None, shipped.get(name), in_force.get(name))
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


def _calling_generate() -> tuple[Any, GenerationConfig, list[Any]]:
    """The model, config and processors of the running decoding loop.

    transformers shows a processor none of them, and under its defaults the draws would silently follow the
    wrong law. So they are read from the loop's frame.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if {"self", "generation_config", "logits_processor"} <= set(frame.f_code.co_varnames):
            return (
                frame.f_locals["self"],
                frame.f_locals["generation_config"],
                frame.f_locals["logits_processor"],
            )
        frame = frame.f_back
    raise RuntimeError("StochasticBeamLogitsProcessor works only inside `generate`, under stock beam search")
