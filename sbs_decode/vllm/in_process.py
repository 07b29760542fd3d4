"""A `vllm.LLM` in this process, driven step by step so that requests can join while others run."""

import sys
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from typing import Any

from sbs_decode.errors import EngineError
from sbs_decode.vllm.backend import Output


class InProcess:
    """One thread owns the engine while there are requests, and ends when there are none."""

    def __init__(self, llm: Any) -> None:
        self._engine, config = llm.llm_engine, llm.llm_engine.model_config
        self.model, self.checkpoint, self.max_length = config.model, config.model, config.max_model_len
        self._lock = threading.Lock()
        self._new: list[tuple[str, Sequence[int], Mapping[str, Any]]] = []
        self._futures: dict[str, Future[list[Output]]] = {}
        self._driver: threading.Thread | None = None
        self._users = 0

    def generate(self, prompt: Sequence[int], parameters: Mapping[str, Any]) -> list[Output]:
        name = f"sbs-decode-{uuid.uuid4().hex}"
        future: Future[list[Output]] = Future()
        with self._lock:
            if not self._users:
                raise CancelledError
            self._new.append((name, prompt, parameters))
            self._futures[name] = future
            if self._driver is None:
                self._driver = threading.Thread(target=self._drive, daemon=True)
                self._driver.start()
        return future.result()

    def check_tokenizer(self, tokenizer: Any) -> None:
        """It is the engine's own."""

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Leave the engine idle, or the caller's next `generate` would receive these outputs."""
        with self._lock:
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                driver = None if self._users else self._driver
            if driver is not None:
                driver.join()

    def _drive(self) -> None:
        while True:
            with self._lock:
                new, self._new = self._new, []
                if not self._futures:
                    self._driver = None
                    return
                running = [*self._futures]
            try:
                if not self._users:
                    raise CancelledError
                self._step(new)
            except Exception as error:
                self._fail(running, error)

    def _step(self, new: list[tuple[str, Sequence[int], Mapping[str, Any]]]) -> None:
        sampling = sys.modules["vllm.sampling_params"]
        for name, prompt, parameters in new:
            fields = sampling.SamplingParams(
                **parameters,
                output_kind=sampling.RequestOutputKind.FINAL_ONLY,
                detokenize=bool(parameters.get("stop")),
            )
            self._engine.add_request(name, {"prompt_token_ids": list(prompt)}, fields)
        for result in self._engine.step():
            if result.finished and result.request_id in self._futures:
                outputs = [*map(_output, sorted(result.outputs, key=lambda output: output.index))]
                with self._lock:
                    self._futures.pop(result.request_id).set_result(outputs)

    def _fail(self, names: list[str], error: Exception) -> None:
        failure = EngineError(f"vLLM failed: {type(error).__name__}: {error}")
        failure.__cause__ = error
        try:
            self._engine.abort_request(names)
        except Exception as second:  # the engine is dead, and the callers must still hear of it
            failure.add_note(f"Its requests could not be aborted: {second}")
        with self._lock:
            for name in self._futures.keys() & names:
                self._futures.pop(name).set_exception(failure)


def _output(output: Any) -> Output:
    log_probs = [{token: entry.logprob for token, entry in step.items()} for step in output.logprobs]
    return Output(list(output.token_ids), log_probs)
