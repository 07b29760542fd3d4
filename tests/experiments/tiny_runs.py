"""A folder with a tiny translation model, its data and a config, and the commands run on it."""

import csv
import json

import pytest
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from toys import tiny_llama, tiny_t5
from transformers import PreTrainedTokenizerFast

from sbs_decode.cli import main

WORDS = ["<pad>", "</s>", "<unk>", "red", "green", "blue", "cat", "dog"]
SOURCES = ["red cat", "green dog cat", "blue", "dog dog red green", "cat blue cat", "green", "red red dog"]
REFERENCES = ["cat red", "dog green", "blue blue", "red dog green cat", "cat cat", "green dog", "dog red"]
SETTINGS = {
    "model": "unset",
    "out": "out",
    "data": {"source": "source.txt", "reference": "reference.txt"},
    "diversity": {"sizes": [2, 4], "temperatures": [0.3, 1.0], "penalties": [0.5], "batch_size": 3},
    "estimation": {
        "sentences": 1,
        "min_words": 2,
        "max_words": 3,
        "temperatures": [0.5],
        "sizes": [1, 4],
        "repetitions": 5,
        "reference_size": 8,
        "reference_repetitions": 2,
        "other_strategies": {"systematic_beam": [4]},
    },
}


def save_model(folder, seed=0, chat_template=None):
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    special = {
        "pad_token": "<pad>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "chat_template": chat_template,
    }
    PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=64, **special).save_pretrained(folder)
    (tiny_llama if chat_template else tiny_t5)(len(WORDS), seed).save_pretrained(folder)
    return folder


def rounded(value):
    if isinstance(value, dict):
        return {key: rounded(each) for key, each in value.items()}
    if isinstance(value, list):
        return [rounded(each) for each in value]
    return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value


class Project:
    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        self.config, self.out = folder / "config.yaml", folder / "out"
        folder.mkdir(exist_ok=True)
        (folder / "source.txt").write_text("\n".join(SOURCES))
        (folder / "reference.txt").write_text("\n".join(REFERENCES))
        self.configure()

    def configure(self, **changes):
        settings = SETTINGS | {"model": str(self.model)}
        for key, value in changes.items():
            settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
        self.config.write_text(yaml.safe_dump(settings))

    def run(self, command, *options):
        return main([command, str(self.config), *map(str, options)])

    def results(self, experiment):
        lines = (self.out / f"{experiment}.jsonl").read_text().splitlines()
        return sorted(map(json.loads, lines), key=lambda result: result["id"])

    def table(self, name):
        return list(csv.DictReader((self.out / f"{name}.csv").read_text().splitlines()))

    def files(self):
        return {path.name: path.read_bytes() for path in self.out.glob("[!.]*")}
