"""Hold a request to a grammar or to `prefix_allowed_tokens_fn`, by masking each step or by conditioning."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PrefixConstrainedLogitsProcessor

from sbs_decode.errors import InputError, InputTypeError
from sbs_decode.grammars.grammar import Grammar
from sbs_decode.grammars.matching import GrammarConstraint
from sbs_decode.hf import compat
from sbs_decode.hf.generate.catalogue import CatalogueConstraint
from sbs_decode.hf.generate.request import Request, token_ids
from sbs_decode.hf.generate.stateful import StatefulLogitsProcessor
from sbs_decode.samples import Samples
from sbs_decode.search.checks import check_count
from sbs_decode.search.distinct import Text
from sbs_decode.search.engine import Constraint
from sbs_decode.text.decoding import TextDecoder


@dataclass(frozen=True)
class Restriction:
    """The arguments of `sample` that say which outputs are valid, and how the others are ruled out."""

    grammar: Grammar | Sequence[Grammar] | None = None
    conditional: bool | None = None
    max_expansions: int | None = None
    tokenizer: Any = None

    def __post_init__(self) -> None:
        if not all(isinstance(each, Grammar) for each in self.grammars):
            raise InputTypeError(
                "grammar must be a `Grammar`, such as `Grammar.regex(pattern)`, or a list of one for each "
                f"input, got {self.grammar!r:.80}"
            )
        if not isinstance(self.conditional, bool | None):
            raise InputTypeError(f"conditional must be True or False, got {self.conditional!r}")
        if self.max_expansions is not None:
            check_count("max_expansions", self.max_expansions)
            if not self.is_conditional:
                raise InputError("`max_expansions` is the budget of a conditional search, and this is none")

    @classmethod
    def recorded(cls, samples: Samples, arguments: Mapping[str, Any]) -> "Restriction":
        """That of a sample, as far as `arguments` do not replace it."""
        settings, grammar = samples.settings, samples.settings.get("grammar")
        grammar = [*map(Grammar, grammar)] if isinstance(grammar, list) else grammar and Grammar(grammar)
        return cls(
            arguments.get("grammar", grammar),
            settings.get("conditional", False),
            arguments.get("max_expansions", settings.get("max_expansions")),
            arguments.get("tokenizer"),
        )

    @functools.cached_property
    def grammars(self) -> list[Grammar]:
        """As they were given: none, one for all inputs, or one for each."""
        if isinstance(self.grammar, list | tuple):
            return [*self.grammar]
        return [] if self.grammar is None else [cast(Grammar, self.grammar)]

    @functools.cached_property
    def is_conditional(self) -> bool:
        """The default goes by the grammars alone, since a choice made by the search's luck would bias it."""
        if self.conditional is not None or not self.grammars:
            return bool(self.conditional)
        return self.max_expansions is not None or all(each.has_few_texts for each in self.grammars)

    @property
    def settings(self) -> dict[str, Any]:
        """What a sample records of it."""
        definitions = [each.definition for each in self.grammars]
        settings = {
            "grammar": definitions[0] if isinstance(self.grammar, Grammar) else definitions or None,
            "conditional": self.is_conditional if definitions else self.is_conditional or None,
            "max_expansions": self.max_expansions,
        }
        return {name: value for name, value in settings.items() if value is not None}

    def fits(self, index: int, text: str) -> bool:
        """Whether a row's text is valid. Masking leaves rows that are not, as when a limit cuts them off."""
        return not self._masks_text or self.grammars[index % len(self.grammars)].fits(text)

    @functools.cached_property
    def _masks_text(self) -> bool:
        return not self.is_conditional and any(each.is_text for each in self.grammars)

    def marked(self, samples: Samples) -> Samples:
        """The sample with each row that does not fit marked as truncated, whatever ended it."""
        if not self._masks_text:
            return samples
        by_search = enumerate(samples.texts(self.tokenizer))
        fits = [[self.fits(at // samples.settings["repeats"], text) for text in row] for at, row in by_search]
        return replace(samples, truncated=samples.truncated | samples.valid & ~samples.valid.new_tensor(fits))

    def applied_to(self, request: Request) -> Request:
        """The request for the distribution that `log_probs` are under: the masked one, or the free one."""
        if not all(each.needs_eos for each in self.grammars) and self.tokenizer is not None:
            request = replace(request, criteria=[*request.criteria, _Ending(self._matching(request))])
        if self.is_conditional:
            return replace(request, processors=[each for each in request.processors if not _is_listing(each)])
        processors = [
            _Masking(_Listing(each, request)) if _is_listing(each) else each for each in request.processors
        ]
        if self.grammar is not None:  # it comes first, so that an EOS forced at the length limit overrides it
            processors.insert(0, self._catalogue(request) or _Masking(self._matching(request)))
        return replace(request, processors=processors)

    def constraint(self, request: Request) -> Constraint | None:
        """What to condition on, if anything."""
        if not self.is_conditional:
            return None
        parts: list[Constraint] = [
            _Listing(each, request) for each in request.processors if _is_listing(each)
        ]
        if self.grammar is not None:
            parts.append(self._catalogue(request) or self._matching(request))
        if not parts:
            raise InputError(
                "`conditional=True` needs a `grammar` or a `prefix_allowed_tokens_fn` to condition on"
            )
        return _AllOf(parts) if len(parts) > 1 else parts[0]

    def _catalogue(self, request: Request) -> CatalogueConstraint | None:
        if all(each.is_text for each in self.grammars):
            return None
        if len({*self.grammars}) > 1:
            raise InputError("a catalogue must be the grammar of all inputs: sample the others apart")
        if not (catalogue := self.grammars[0].catalogue):
            raise InputError("a sample does not keep its catalogue: pass it again, as `grammar`")
        return CatalogueConstraint(catalogue, request, self.is_conditional)

    def _matching(self, request: Request) -> GrammarConstraint:
        if self.tokenizer is None:
            raise InputError("a grammar is matched against the text of each token: pass `tokenizer`")
        config, count = request.config, len(request.prompts)
        grammars = self.grammars * (count if isinstance(self.grammar, Grammar) else 1)
        if len(grammars) != count:
            raise InputError(f"got {len(grammars)} grammars for {count} inputs: pass one, or one for each")
        # BART and its kin write their BOS themselves.
        openers = (
            token_ids(config.forced_bos_token_id)
            + token_ids(config.bos_token_id) * request.model.config.is_encoder_decoder
        )
        return GrammarConstraint(
            grammars, self.tokenizer, texts(request, self.tokenizer), token_ids(config.eos_token_id), openers
        )


def texts(request: Request, tokenizer: Any) -> Text:
    """Texts as `Samples.texts` will give them. Without a tokenizer, a message can still show the ids."""
    if tokenizer is None:
        return lambda index, tokens: " ".join(map(str, tokens))

    @functools.cache
    def after_prompt(index: int) -> Callable[[tuple[int, ...]], str]:
        return TextDecoder(tokenizer, request.settings).after(request.prompts[index].tolist())

    return lambda index, tokens: after_prompt(index)(tokens)


class _Masking(StatefulLogitsProcessor):
    def __init__(self, constraint: Any) -> None:
        self._constraint, self.forced = constraint, getattr(constraint, "forced", None)

    def start(self, index: int) -> Any:
        return self._constraint.start(index)

    def advance(self, state: Any, token: int) -> Any:
        return self._constraint.advance(state, token)

    def process(self, states: Sequence[Any], scores: Tensor) -> Tensor:
        return scores.masked_fill(
            ~self._constraint.allowed(states, scores.shape[1]).to(scores.device), -math.inf
        )


class _Ending(_Masking):
    """A stopping criterion, which gets no scores."""

    def process(self, states: Sequence[Any], scores: Tensor) -> Tensor:
        return torch.tensor([*map(self._constraint.ends_here, states)], device="cpu")


class _Listing:
    """`prefix_allowed_tokens_fn`, with its two arguments as the state."""

    def __init__(self, processor: Any, request: Request) -> None:
        self.function, self.prompts = compat.allowed_tokens_function(processor), request.prompts

    def start(self, index: int) -> tuple[int, Tensor]:
        return index, self.prompts[index]

    def advance(self, state: tuple[int, Tensor], token: int) -> tuple[int, Tensor]:
        return state[0], F.pad(state[1], (0, 1), value=token)

    def allowed(self, states: Sequence[tuple[int, Tensor]], vocab_size: int) -> Tensor:
        mask = torch.zeros(len(states), vocab_size, dtype=torch.bool, device="cpu")
        for row, state in zip(mask, states, strict=True):
            row[torch.as_tensor(self.function(*state), dtype=torch.long).cpu()] = True
        return mask

    def is_complete(self, state: Any) -> bool:
        return True


@dataclass(frozen=True)
class _AllOf:
    parts: list[Constraint]

    def start(self, index: int) -> list[Any]:
        return [part.start(index) for part in self.parts]

    def advance(self, state: list[Any], token: int) -> list[Any]:
        return [part.advance(own, token) for part, own in zip(self.parts, state, strict=True)]

    def allowed(self, states: Sequence[list[Any]], vocab_size: int) -> Tensor:
        by_part = zip(self.parts, zip(*states, strict=True), strict=True)
        return functools.reduce(torch.logical_and, (part.allowed(own, vocab_size) for part, own in by_part))

    def is_complete(self, state: list[Any]) -> bool:
        return all(part.is_complete(own) for part, own in zip(self.parts, state, strict=True))


def _is_listing(processor: Any) -> bool:
    return type(processor) is PrefixConstrainedLogitsProcessor
