"""A `vllm.LLM` in this process, driven step by step so that requests can join while others run."""

import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from sbs_decode.errors import EngineError
from sbs_decode.vllm.backend import Output


class InProcess:
    """The engine is not safe across threads, so one thread runs all the private methods, in turn."""

    def __init__(self, llm: Any) -> None:
        self._engine, config = llm.llm_engine, llm.llm_engine.model_config
        self.model, self.checkpoint, self.max_length = config.model, config.model, config.max_model_len
        self._owner, self._users = ThreadPoolExecutor(1), 0
        self._futures: dict[str, Future[list[Output]]] = {}

    def generate(self, prompt: Sequence[int], parameters: Mapping[str, Any]) -> list[Output]:
        try:
            return self._owner.submit(self._add, prompt, parameters).result().result()
        except Exception as error:
            raise EngineError(f"vLLM failed: {type(error).__name__}: {error}") from error

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Leave the engine idle, or the caller's next `generate` would receive these outputs."""
        self._owner.submit(self._count_users, 1)
        try:
            yield
        finally:
            self._owner.submit(self._count_users, -1).result()

    def _count_users(self, change: int) -> None:
        self._users += change
        if not self._users:
            self._abort(RuntimeError("the call has ended"))

    def _add(self, prompt: Sequence[int], parameters: Mapping[str, Any]) -> Future[list[Output]]:
        if not self._users:
            raise RuntimeError("the call has ended")
        sampling, name = sys.modules["vllm.sampling_params"], f"sbs-decode-{uuid.uuid4().hex}"
        fields = sampling.SamplingParams(
            **parameters,
            output_kind=sampling.RequestOutputKind.FINAL_ONLY,
            detokenize=bool(parameters.get("stop")),
        )
        self._engine.add_request(name, {"prompt_token_ids": list(prompt)}, fields)
        if not self._futures:
            self._owner.submit(self._step)
        return self._futures.setdefault(name, Future())

    def _step(self) -> None:
        try:
            for result in self._engine.step() if self._futures else ():
                if result.finished and result.request_id in self._futures:
                    outputs = [*map(_output, sorted(result.outputs, key=lambda output: output.index))]
                    self._futures.pop(result.request_id).set_result(outputs)
        except Exception as error:
            self._abort(error)
        if self._futures:
            self._owner.submit(self._step)

    def _abort(self, error: Exception) -> None:
        with suppress(Exception):  # the engine may be dead, and the callers must still hear why
            self._engine.abort_request([*self._futures])
        while self._futures:
            self._futures.popitem()[1].set_exception(error)


def _output(output: Any) -> Output:
    log_probs = [{token: entry.logprob for token, entry in step.items()} for step in output.logprobs]
    return Output(list(output.token_ids), log_probs)
