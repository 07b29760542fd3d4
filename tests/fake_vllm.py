"""A stand-in for vLLM over a tiny model, with the habits of the real one that could spoil a sample."""

import json
import math
import random
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import torch
from tokenizers import Tokenizer, decoders, models
from toys import plain_logits, tiny_llama
from transformers import PreTrainedTokenizerFast

TOKENS = ["<pad>", "</s>", "a", "b", "ab", "c"]
MAX_LENGTH = 24
CHECKPOINT_DEFAULTS = {"temperature": 0.5, "top_k": 2, "top_p": 0.5, "min_p": 0.1, "repetition_penalty": 1.2}


def save_checkpoint(folder):
    """Returns the model and its tokenizer. The folder gets no weights."""
    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    backend = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>")
    tokenizer.add_tokens(["def"])  # transformers' stop strings need a tokenizer that can spell "abcdef"
    tokenizer.chat_template = "{% for message in messages %}c{{ message.content }}{% endfor %}c"
    model = tiny_llama(len(TOKENS), bos_token_id=None, max_position_embeddings=MAX_LENGTH)
    for part in (tokenizer, model.config, model.generation_config):
        part.save_pretrained(folder)
    return model, tokenizer


class FakeVLLM:
    def __init__(self, model, tokenizer, folder):
        self.tokenizer, self.folder = tokenizer, str(folder)
        self.mode, self.max_tokens, self.max_biases = "processed_logprobs", math.inf, 1024
        self.cache_config = {
            "block_size": "16",
            "user_specified_block_size": "False",
            "num_gpu_blocks": "728",
        }
        self.keeps_ties = True
        self.logits = cache(lambda context: plain_logits(model, context, ())[-1].float())
        self._log_probs = cache(self._log_probs)

    def complete(self, prompt, parameters):
        """For each output, its tokens and each step's listed log-probabilities."""
        settings = CHECKPOINT_DEFAULTS | parameters
        assert (settings["top_p"], settings["min_p"], settings["repetition_penalty"]) == (1, 0, 1)
        assert len(settings.get("logit_bias", ())) <= self.max_biases
        seed = settings.get("seed") or 0
        return [self._output(prompt, settings, random.Random(seed + index)) for index in range(settings["n"])]

    def _output(self, prompt, settings, generator):
        ends = {*settings.get("stop_token_ids", ()), *(() if settings.get("ignore_eos") else [1])}
        bias = tuple((int(token), max(-100, each)) for token, each in settings.get("logit_bias", {}).items())
        shape = bias, tuple(settings.get("allowed_token_ids", ())), settings["temperature"], settings["top_k"]
        tokens, steps = [], []
        while len(tokens) < min(settings["max_tokens"], self.max_tokens):
            probs, by_mode = self._log_probs((*prompt, *tokens), *shape)
            tokens += generator.choices(range(len(probs)), probs)
            reported = by_mode[self.mode]
            top = sorted(range(len(probs)), key=lambda token: -reported[token])[: settings["logprobs"]]
            steps.append({token: reported[token] for token in (tokens[-1], *top)})
            text = "".join(TOKENS[token] for token in tokens)  # of the generated tokens only
            if tokens[-1] in ends or any(stop in text for stop in settings.get("stop", ())):
                break
        return tokens, steps

    def _log_probs(self, context, bias, allowed, temperature, top_k):
        raw = self.logits(context)
        logits = raw.clone()
        if allowed:
            logits[[token for token in range(len(raw)) if token not in allowed]] = -math.inf
        for token, value in bias:
            logits[token] += value
        logits /= temperature
        if 0 < top_k < len(raw):  # vLLM's torch code keeps all ties, and its Triton kernel the first ones
            values, order = logits.sort(descending=True, stable=True)
            logits[logits < values[top_k - 1] if self.keeps_ties else order[top_k:]] = -math.inf
        by_mode = {"raw_logits": raw, "processed_logits": logits}
        by_mode |= {mode.replace("logits", "logprobs"): each.log_softmax(0) for mode, each in by_mode.items()}
        return logits.softmax(0, dtype=torch.float64).tolist(), {
            name: each.tolist() for name, each in by_mode.items()
        }


class FakeLLM:
    """The parts of `vllm.LLM` that are used. Shorter outputs finish in earlier steps."""

    def __init__(self, fake):
        self.fake, self.llm_engine, self.requests = fake, self, {}
        self.model_config = SimpleNamespace(model=fake.folder, max_model_len=MAX_LENGTH, revision=None)
        self.vllm_config = SimpleNamespace(cache_config=SimpleNamespace(metrics_info=fake.cache_config.copy))

    def get_tokenizer(self):
        return self.fake.tokenizer

    def add_request(self, name, prompt, parameters):
        self.requests[name] = self.fake.complete(prompt["prompt_token_ids"], parameters)

    def abort_request(self, names):
        for name in names:
            self.requests.pop(name, None)

    def step(self):
        name = min(self.requests, key=lambda name: len(self.requests[name][0][0]))
        outputs = [
            SimpleNamespace(
                index=index,
                token_ids=tokens,
                logprobs=[
                    {token: SimpleNamespace(logprob=each) for token, each in step.items()} for step in steps
                ],
            )
            for index, (tokens, steps) in enumerate(self.requests.pop(name))
        ]
        return [SimpleNamespace(request_id=name, finished=True, outputs=outputs[::-1])]


class FakeServer(ThreadingHTTPServer):
    """On a free loopback port. `interfere(handler, body)` may answer in its place, and then returns True."""

    request_queue_size = 256

    def __init__(self, fake, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.fake, self.url = fake, f"http://127.0.0.1:{self.server_port}"
        self.cards = [{"id": "tiny", "root": fake.folder, "parent": None, "max_model_len": MAX_LENGTH}]
        self.api_key, self.seen, self.interfere = None, [], lambda handler, body: False
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._serve({})

    def do_POST(self):
        self._serve(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def answer(self, status, content, **headers):
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)
        return True

    def log_message(self, *arguments):
        pass

    def _serve(self, body):
        server = self.server
        server.seen.append((self.path, self.headers.get("Authorization"), body))
        if server.interfere(self, body):
            return
        if server.api_key and self.headers.get("Authorization") != f"Bearer {server.api_key}":
            self.answer(401, {"error": "Unauthorized"})
        elif self.path == "/v1/models":
            self.answer(200, {"data": server.cards})
        elif self.path == "/metrics":
            labels = ",".join(f'{name}="{value}"' for name, value in server.fake.cache_config.items())
            self.answer(200, f"# TYPE vllm:cache_config_info gauge\nvllm:cache_config_info{{{labels}}} 1.0\n")
        elif self.path == "/tokenize":
            self.answer(
                200, {"tokens": server.fake.tokenizer.encode(body["prompt"], add_special_tokens=False)}
            )
        else:
            outputs = enumerate(server.fake.complete(body["prompt"], body))
            self.answer(200, {"choices": [choice(index, *output) for index, output in outputs][::-1]})


def choice(index, tokens, steps):
    top = [{f"token_id:{token}": max(each, -9999.0) for token, each in step.items()} for step in steps]
    return {"index": index, "token_ids": tokens, "logprobs": {"top_logprobs": top}}
