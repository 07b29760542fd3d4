"""Time each feature on a small and a large input, beside the plain way to do the same or a like job."""

import json
import random
import subprocess
import sys
import tempfile
from functools import cache, partial
from itertools import starmap
from pathlib import Path

import measuring
import sacrebleu
import torch
from measuring import SMOLLM, T5, measure, print_table
from workloads import OPTIMIZED, PREFIX, Workload, draw_inputs, generate, load_tokenizer, run_command

import sbs_decode

TRANSLATION = {"small": Workload(T5, 10, 0.5, 128, max_words=12), "large": Workload(T5, 32, 0.5, 128, 4, 30)}
PROMPT = {
    "small": Workload(SMOLLM, 4, 1.0, 16, prompt_tokens=16),
    "large": Workload(SMOLLM, 16, 1.0, 32, prompt_tokens=128),
}
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "age": {"type": "integer", "maximum": 99}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


class Features:
    """Each feature yields its name, its call, and the name and call of its baseline."""

    def __init__(self, args, folder):
        self.args, self.folder = args, folder
        self.lines, self.references = (measuring.read_lines(path) for path in (args.source, args.reference))
        self.model = cache(lambda name: sbs_decode.optimize(measuring.load(name, args.device, args.dtype)))

    def inputs(self, workload):
        return draw_inputs(workload, self.lines, 0, self.args.device)

    def sampler(self, workload):
        settings = {"k": workload.k, "temperature": workload.temperature, "seed": 0}
        settings |= {"max_new_tokens": workload.max_new_tokens, "tokenizer": load_tokenizer(workload.model)}
        model, inputs = self.model(workload.model), self.inputs(workload)
        return partial(sbs_decode.sample, model, **inputs.tensors, **settings)

    def generate(self, size):
        workload = TRANSLATION[size]
        call = partial(generate, self.model(T5), OPTIMIZED, workload, self.inputs(workload), 0)
        yield "generate", call, "sample", self.sampler(workload)

    def rescore(self, size):
        for kind, workload in {"T5": TRANSLATION[size], "SmolLM2": PROMPT[size]}.items():
            model, inputs = self.model(workload.model), self.inputs(workload).tensors
            samples = self.sampler(workload)()
            ours = partial(sbs_decode.rescore, model, samples, **inputs)
            plain = partial(teacher_forced, model, samples, **inputs)
            yield f"rescore, {kind}", torch.no_grad()(ours), "teacher forcing", torch.no_grad()(plain)
            ours, plain = (partial(differentiate, model, call) for call in (ours, plain))
            yield f"rescore and gradient, {kind}", ours, "teacher forcing", plain

    def extend(self, size):
        workload = TRANSLATION[size]
        sample, inputs = self.sampler(workload), self.inputs(workload).tensors
        call = partial(sbs_decode.extend, self.model(T5), sample(), **inputs, n=workload.k)
        yield "extend to 2k", call, "sample 2k", partial(sample, k=2 * workload.k)

    def distinct_by(self, size):
        sample = self.sampler(TRANSLATION[size])
        yield "distinct texts", partial(sample, distinct_by="text"), "distinct tokens", sample

    def grammar(self, size):
        tokenizer, k = load_tokenizer(SMOLLM), {"small": 2, "large": 16}[size]
        chat = [{"role": "user", "content": f"Invent a person, as JSON that fits {json.dumps(SCHEMA)}"}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        sample = partial(sbs_decode.sample, self.model(SMOLLM), **inputs.to(self.args.device), k=k, seed=0)
        grammar = {"grammar": sbs_decode.Grammar.json_schema(SCHEMA), "tokenizer": tokenizer}
        masked = partial(sample, **grammar, conditional=False, max_new_tokens=32)
        length = int(masked().lengths.max())
        yield "masking by a grammar", masked, "no grammar", partial(sample, max_new_tokens=length)
        yield "conditioning on it", partial(masked, conditional=True), "masking", masked

    def mbr(self, size):
        workload = TRANSLATION["large"]._replace(sentences=1, k={"small": 10, "large": 1000}[size])
        samples = self.sampler(workload)()
        texts = partial(samples.texts, load_tokenizer(T5))
        rows = zip(samples.tokens[0].tolist(), samples.lengths[0].tolist(), strict=True)
        decode = partial(load_tokenizer(T5).batch_decode, [ids[:length] for ids, length in rows])
        yield "texts", texts, "batch_decode", decode
        for name, metric in {"chrf": sacrebleu.CHRF(), "bleu": sacrebleu.BLEU(effective_order=True)}.items():
            call = partial(sbs_decode.minimum_bayes_risk, samples, texts(), name)
            loop = partial(score_pairs, metric, texts()[0][:100])
            yield f"MBR, {name}", call, "sacrebleu on at most 100 of the texts", loop

    def catalogue(self, size):
        k, items = {"small": (10, 1000), "large": (200, 1_000_000)}[size]
        sample = self.sampler(Workload(T5, k, 1.0, 4, sentences=4))
        yield (
            "masking by a catalogue",
            partial(sample, grammar=catalogue(items), conditional=False),
            "none",
            sample,
        )

    def long_output(self, size):
        length = {"small": 200, "large": 2000}[size]
        workload = Workload(SMOLLM, 4, 1.0, length, prompt_tokens=16)
        model, inputs = self.model(SMOLLM), self.inputs(workload).tensors
        stock = {"do_sample": True, "top_k": 0, "num_return_sequences": 4, "max_new_tokens": length}
        stock = partial(model.generate, **inputs, **stock, min_new_tokens=length)
        yield "long output", partial(self.sampler(workload), min_new_tokens=length), "stock sampling", stock

    def start_up(self, size):
        name, kind = {"small": (T5, "Seq2SeqLM"), "large": (SMOLLM, "CausalLM")}[size]
        load = f"t.AutoModelFor{kind}.from_pretrained({name!r}); t.AutoTokenizer.from_pretrained({name!r})"
        ours = partial(python, "-m", "sbs_decode", "sample", name, "Yes.", "--max-new-tokens=2")
        yield (
            "start-up",
            ours,
            "loading the model",
            partial(python, "-c", f"import transformers as t; {load}"),
        )

    def score(self, size):
        """The large file repeats each of 16 lines' samples, since drawing thousands would take long."""
        source, samples, reference = (Path(self.folder, name) for name in ("few", "samples", "theirs"))
        source.write_text("\n".join(self.lines[:16]), encoding="utf-8")
        drawn = run_command("sample", T5, "-k10", file=source, prefix=PREFIX, temperature=0.5, seed=0)
        records = [*map(json.loads, drawn)] * {"small": 1, "large": 100}[size]
        numbered = (each | {"line": at, "inputs_count": len(records)} for at, each in enumerate(records, 1))
        samples.write_text("".join(json.dumps(each) + "\n" for each in numbered), encoding="utf-8")
        references = [self.references[each["line"] - 1] for each in records]
        reference.write_text("\n".join(references), encoding="utf-8")
        pairs = [
            (each["text"], [own])
            for record, own in zip(records, references, strict=True)
            for each in record["samples"]
        ]
        ours, metric = (
            partial(run_command, "score", str(samples), str(reference), metric="chrf"),
            sacrebleu.CHRF(),
        )
        yield (
            "sbs-decode score",
            ours,
            "sacrebleu on each text",
            lambda: [*starmap(metric.sentence_score, pairs)],
        )

    def commands(self, size):
        chosen = random.Random(0).sample(range(len(self.lines)), {"small": 1, "large": 16}[size])
        source, reference = (Path(self.folder, name) for name in ("source", "reference"))
        for path, lines in {source: self.lines, reference: self.references}.items():
            path.write_text("\n".join(lines[index] for index in chosen), encoding="utf-8")
        options = {"prefix": PREFIX, "temperature": 0.5, "seed": 0}
        options |= {"device": self.args.device, "dtype": self.args.dtype}
        sample = partial(run_command, "sample", T5, "-k10", file=source, **options)
        tokens = partial(sample, distinct="tokens")
        evaluate = partial(run_command, "evaluate", T5, str(source), str(reference), "-k10", **options)
        yield "sbs-decode sample", sample, "--distinct tokens", tokens
        yield "sbs-decode evaluate", evaluate, "sample --distinct tokens", tokens


@cache
def catalogue(items):
    """Items of four random codes, each from 256 tokens of its own."""
    codes = torch.randint(256, (items, 4), generator=torch.Generator().manual_seed(0))
    return sbs_decode.Grammar.tokens(codes + 3 + 256 * torch.arange(4))


def python(*arguments):
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def teacher_forced(model, samples, input_ids, attention_mask):
    """The log-probabilities as one would compute them by hand."""
    tokens, k = samples.tokens.flatten(0, 1), samples.tokens.shape[1]
    ids, mask = (each.repeat_interleave(k, 0) for each in (input_ids, attention_mask))
    if model.config.is_encoder_decoder:
        decoder_ids = model.prepare_decoder_input_ids_from_labels(tokens)
        logits = model(ids, mask, decoder_input_ids=decoder_ids, use_cache=False).logits
    else:
        ids = torch.cat([ids, tokens[:, :-1]], 1)
        logits = model(ids, logits_to_keep=tokens.shape[1], use_cache=False).logits
    log_probs = (
        (logits.float() / samples.settings["temperature"]).log_softmax(-1).gather(2, tokens[..., None])
    )
    is_drawn = torch.arange(tokens.shape[1], device=tokens.device) < samples.lengths.flatten()[:, None]
    return (log_probs[..., 0] * is_drawn).sum(1)


def differentiate(model, score):
    score().sum().backward()
    model.zero_grad()


def score_pairs(metric, texts):
    return [[metric.sentence_score(text, [other]).score for other in texts] for text in texts]


def main():
    names = ["generate", "rescore", "extend", "distinct_by", "grammar", "catalogue", "long_output", "mbr"]
    names += ["commands", "score", "start_up"]
    parser, examples = measuring.parser(__doc__), Path(__file__).parents[1] / "examples"
    parser.add_argument("--source", type=Path, default=examples / "sentences.en", help="English sentences")
    parser.add_argument("--reference", type=Path, default=examples / "sentences.fr", help="their French")
    parser.add_argument("--features", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    if args.random_weights:
        parser.error("this benchmark runs the pretrained checkpoints")
    print(measuring.describe(args), end="\n\n", flush=True)
    sbs_decode.install()

    def rows(features):
        for feature in args.features:
            # The better of two small calls is a warm one, and the large call comes after them.
            for size, calls in {"small": 2, "large": 1}.items():
                for name, ours, baseline_name, baseline in getattr(features, feature)(size):
                    costs = [[measure(call, args.device) for call in (ours, baseline)] for _ in range(calls)]
                    costs = [min(each) for each in zip(*costs, strict=True)]
                    cells = [f"{seconds:.3f} ({megabytes:.0f})" for seconds, megabytes in costs]
                    ratio = costs[0].seconds / costs[1].seconds
                    yield name, size, cells[0], baseline_name, cells[1], f"{ratio:.2f}"

    header = ["Feature", "input", "seconds (peak MB)", "baseline", "seconds (peak MB)", "share of its time"]
    with tempfile.TemporaryDirectory() as folder:
        print_table(header, rows(Features(args, folder)))


if __name__ == "__main__":
    main()
