"""The client, against a stand-in server that fails in the ways that real ones do."""

import math
import pickle
import random
import threading
import time
from contextlib import suppress

import pytest
from fake_vllm import FakeServer, choice
from toys import assert_rescores

import sbs_decode
from sbs_decode.errors import EngineError, InputError, InputTypeError, UnfinishedError
from sbs_decode.vllm import throttle

PROMPTS = ["a", "b", "c", "ab", "ca", "cb"]
KEY = "secret-0123"


def sample(engine):
    return sbs_decode.sample(engine, PROMPTS, k=5, seed=0, temperature=0.3, max_new_tokens=4)


def is_sampling(body):
    return "seed" in body


def test_a_server_gives_the_models_probabilities(vllm_server, tiny_checkpoint):
    samples = sample(sbs_decode.VLLM(vllm_server.url + "/v1/", top_log_probs=1))
    model, tokenizer, _ = tiny_checkpoint
    assert_rescores(model, tokenizer(PROMPTS)["input_ids"], samples, temperature=0.3)


def test_retries_and_timeouts_change_nothing(vllm_server):
    engine, chance = sbs_decode.VLLM(vllm_server.url, timeout=0.5, retries=20), random.Random(0)
    expected, faults = sample(engine), set()

    def interfere(handler, body):
        if not is_sampling(body) or chance.random() > 0.4:
            return False
        faults.add(fault := chance.choice([429, 500, 503, "hang up", "hang up", "stall"]))
        time.sleep(0.6 * (fault == "stall"))
        return isinstance(fault, str) or handler.answer(fault, "busy")

    vllm_server.interfere = interfere
    samples = sample(engine)
    assert len(faults) >= 3
    assert samples.sequences.equal(expected.sequences)
    assert samples.gumbels.equal(expected.gumbels)


@pytest.mark.parametrize("mode", ["processed_logprobs", "raw_logprobs"])
def test_a_server_may_restart_but_not_with_other_flags(vllm_server, mode):
    engine = sbs_decode.VLLM(vllm_server.url, concurrency=1, retries=200)
    expected, again = sample(engine), []

    def restart(handler, body):
        if is_sampling(body):
            vllm_server.stop()
            vllm_server.fake.mode = mode
            threading.Timer(
                0.05, lambda: again.append(FakeServer(vllm_server.fake, vllm_server.server_port))
            ).start()
        return is_sampling(body)

    vllm_server.interfere = restart
    if mode == "processed_logprobs":
        assert sample(engine).sequences.equal(expected.sequences)
    else:
        with pytest.raises(InputError, match="--logprobs-mode"):
            sample(engine)
    again[0].stop()


def test_finished_inputs_are_kept_and_the_rest_resume(vllm_server):
    engine = sbs_decode.VLLM(vllm_server.url, concurrency=1, retries=1)
    expected = sample(engine)
    vllm_server.interfere = lambda handler, body: (
        body["prompt"][0] == 4 and handler.answer(500, {"error": {"message": "EngineCore died"}})
    )
    with pytest.raises(UnfinishedError, match="status 500: EngineCore died") as caught:
        sample(engine)
    error = caught.value
    assert error.finished == [0, 1, 2]
    assert error.samples.sequences.equal(expected.select(error.finished).sequences)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)

    vllm_server.interfere, vllm_server.seen[:] = lambda handler, body: False, []
    assert error.resume().sequences.equal(expected.sequences)
    assert not any(body["prompt"] == [2] for *_, body in vllm_server.seen)


def test_the_finished_repeats_of_an_input_stay_one_input(vllm_server):
    engine, arguments = sbs_decode.VLLM(vllm_server.url, concurrency=1, retries=0), {"k": 1, "repeats": 3}
    arguments |= {"seed": [5, 6], "max_new_tokens": 1}
    expected = sbs_decode.sample(engine, [[2], [3]], **arguments)
    last = [body for *_, body in vllm_server.seen if is_sampling(body)][-1]
    vllm_server.interfere = lambda handler, body: body == last and handler.answer(500, "died")
    with pytest.raises(UnfinishedError) as caught:
        sbs_decode.sample(engine, [[2], [3]], **arguments)
    kept = caught.value.samples
    assert kept.sequences.equal(expected.sequences[:5])
    assert kept.settings["seed"] == [5, 5, 5, 6, 6]
    assert kept.input_keys.unique_consecutive(return_counts=True)[1].tolist() == [3, 2]


def test_a_request_that_always_times_out_is_an_error(vllm_server):
    engine = sbs_decode.VLLM(vllm_server.url, timeout=0.7, retries=1)
    vllm_server.interfere = lambda handler, body: is_sampling(body) and not time.sleep(1)
    with pytest.raises(UnfinishedError, match="timed out"):
        sbs_decode.sample(engine, "a", k=2)
    first, second = (body for *_, body in vllm_server.seen if is_sampling(body))
    assert first == second


def drip(handler, start):
    with suppress(OSError):
        handler.wfile.write(start)
        for _ in range(100):
            time.sleep(0.05)
            handler.wfile.write(b" ")
    return True


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (lambda handler: handler.answer(503, "busy", **{"Retry-After": 5}), "status 503"),
        (lambda handler: drip(handler, b"HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\n"), "timed out"),
        (lambda handler: drip(handler, b"HTTP/1.0 200 OK\r\n\r\n"), "timed out"),
        (lambda handler: drip(handler, b"HTTP/1.1 200 OK\r\nServer:"), "timed out"),
    ],
    ids=["Retry-After", "a body", "a body of no stated length", "a header"],
)
def test_a_wait_is_bounded_by_the_timeout_and_the_retries(vllm_server, reply, message):
    engine = sbs_decode.VLLM(vllm_server.url, timeout=0.3, retries=1, concurrency=1)
    vllm_server.interfere = lambda handler, body: is_sampling(body) and reply(handler)
    start = time.monotonic()
    with pytest.raises(UnfinishedError, match=message):
        sbs_decode.sample(engine, PROMPTS, k=3000)  # each takes many requests
    assert time.monotonic() - start < 4


@pytest.mark.parametrize(
    ("token", "listed"),
    [
        *((2, {2: value}) for value in (math.nan, -9999.0, -500.0, 0.5, 5.0, math.inf)),
        (2, {2: -1.0, 3: math.nan}),
        (2, {2: -0.1, 3: -0.1}),
        (2, {2: -1.0, 3: -9999.0}),  # nothing else is possible, and yet most of the mass is missing
        (2, {3: -1.0}),
        (6, {6: -1.0}),
        (2.0, {2: -1.0}),
    ],
    ids=str,
)
def test_an_impossible_reply_is_an_error(vllm_server, token, listed):
    engine = sbs_decode.VLLM(vllm_server.url)
    vllm_server.interfere = lambda handler, body: (
        is_sampling(body) and handler.answer(200, {"choices": [choice(0, [token], [listed])]})
    )
    with pytest.raises(EngineError, match="impossible reply"):
        sbs_decode.sample(engine, "a", k=1, max_new_tokens=1)


@pytest.mark.parametrize("blocks", [728, 12])
def test_a_cpu_gets_no_more_than_a_step_and_its_cache_hold(vllm_server, monkeypatch, blocks):
    monkeypatch.setattr(throttle, "_BUDGET", 40)
    arguments = {"inputs": [*PROMPTS, "a" * 10, "b" * 15], "k": 8, "seed": 0, "max_new_tokens": 3}
    expected, in_flight, loads = sbs_decode.sample(sbs_decode.VLLM(vllm_server.url), **arguments), [], []
    vllm_server.fake.cache_config |= {"block_size": "128", "num_gpu_blocks": str(blocks)}
    engine = sbs_decode.VLLM(vllm_server.url)

    def measure(handler, body):
        in_flight.append(body)
        requests = [(each["n"], len(each["prompt"])) for each in in_flight.copy()]
        loads.append((sum(n for n, _ in requests), sum(n * length for n, length in requests)))
        time.sleep(0.005)
        in_flight.remove(body)

    vllm_server.interfere = measure
    assert sbs_decode.sample(engine, **arguments).tokens.equal(expected.tokens)
    sequences, tokens = map(max, zip(*loads, strict=True))
    assert 1 < sequences <= blocks
    assert tokens <= 40


def test_a_prompt_that_a_cpu_must_split_has_no_seed(vllm_server, monkeypatch):
    monkeypatch.setattr(throttle, "_BUDGET", 10)
    vllm_server.fake.cache_config["block_size"] = "128"
    sbs_decode.sample(sbs_decode.VLLM(vllm_server.url), ["a" * 9, "a" * 11], k=1, max_new_tokens=1)
    seeds = {len(body["prompt"]): body["seed"] for *_, body in vllm_server.seen if is_sampling(body)}
    assert seeds[11] is None is not seeds[9]


def test_a_gateway_may_pass_on_only_the_openai_routes(vllm_server):
    vllm_server.interfere = lambda handler, body: "/v1/" not in handler.path and handler.answer(404, "")
    assert sample(sbs_decode.VLLM(vllm_server.url)).valid.all()


def test_a_server_that_is_down_is_named(vllm_server):
    vllm_server.stop()
    with pytest.raises(EngineError, match=f"{vllm_server.url} does not answer"):
        sbs_decode.VLLM(vllm_server.url)


@pytest.mark.parametrize(
    ("status", "content", "message"),
    [
        (
            400,
            {"error": {"message": "logit_bias is not supported"}},
            "status 400: logit_bias is not supported",
        ),
        (200, "<html>", "did not send a completion"),
        (200, {"choices": []}, "did not send a completion"),
        (200, {"choices": [{"index": 0, "token_ids": [1], "logprobs": None}]}, "did not send a completion"),
    ],
)
def test_a_reply_that_cannot_improve_is_not_retried(vllm_server, status, content, message):
    vllm_server.interfere = lambda handler, body: bool(body) and handler.answer(status, content)
    with pytest.raises(EngineError, match=message):
        sbs_decode.VLLM(vllm_server.url)
    assert len(vllm_server.seen) == 2


def test_the_key_comes_from_the_argument_or_the_environment(vllm_server, monkeypatch):
    vllm_server.api_key = KEY
    with pytest.raises(EngineError, match="needs an API key"):
        sbs_decode.VLLM(vllm_server.url)
    monkeypatch.setenv("VLLM_API_KEY", KEY + "\n")
    engine = sbs_decode.VLLM(vllm_server.url)
    assert KEY not in repr(engine)
    assert KEY.encode() not in pickle.dumps(sample(engine))
    with pytest.raises(EngineError, match=r"refuses the API key$"):
        sbs_decode.VLLM(vllm_server.url, api_key="other")


def test_the_key_goes_nowhere_else_and_is_never_shown(vllm_server, monkeypatch):
    other = FakeServer(vllm_server.fake)
    monkeypatch.setenv("HTTP_PROXY", other.url)
    for interfere, message in (
        (lambda handler, body: handler.answer(307, "", Location=other.url + "/v1/models"), "status 307"),
        (lambda handler, body: handler.answer(502, f"Bad gateway\n{handler.headers}"), r"Bearer \*\*\*"),
    ):
        vllm_server.interfere = interfere
        with pytest.raises(EngineError, match=message) as caught:
            sbs_decode.VLLM(vllm_server.url, api_key=KEY, retries=1)
        assert KEY not in str(caught.value)
    other.stop()
    assert other.seen == []

    address = vllm_server.url.removeprefix("http://")
    for url, key in (
        (f"http://me:{KEY}@{address}", None),
        (f"{vllm_server.url}?key={KEY}", None),
        (address, KEY),
        (vllm_server.url, f"{KEY}\nx"),
    ):
        with pytest.raises(InputError) as caught:
            sbs_decode.VLLM(url, api_key=key)
        assert KEY not in str(caught.value)


def test_an_adapter_must_be_chosen(vllm_server):
    vllm_server.cards.append(
        {"id": "tuned", "root": "/adapters/tuned", "parent": "tiny", "max_model_len": None}
    )
    for model, message in ((None, "say which model"), ("other", "no model 'other'")):
        with pytest.raises(InputError, match=f"{message}.*'tiny', 'tuned'"):
            sbs_decode.VLLM(vllm_server.url, model=model)
    sample(sbs_decode.VLLM(vllm_server.url, model="tuned"))
    assert vllm_server.seen[-1][2]["model"] == "tuned"


def test_the_checkpoint_can_be_named_and_must_match(vllm_server, tmp_path):
    vllm_server.cards[0]["root"] = str(tmp_path / "only" / "there")
    with pytest.raises(InputError, match="`checkpoint`"):
        sbs_decode.VLLM(vllm_server.url)
    sbs_decode.VLLM(vllm_server.url, checkpoint=vllm_server.fake.folder)
    vllm_server.interfere = lambda handler, body: (
        handler.path == "/tokenize" and handler.answer(200, {"tokens": [1]})
    )
    with pytest.raises(InputError, match="is not that of 'tiny'"):
        sbs_decode.VLLM(vllm_server.url, checkpoint=vllm_server.fake.folder)
    with pytest.raises(InputTypeError, match="URL"):
        sbs_decode.VLLM(8000)
