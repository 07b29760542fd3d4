"""The calls that drew the saved samples in `format_1` and `format_2`, on the model in `format_1`."""

from pathlib import Path

import peft
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from sbs_decode import Grammar

FORMAT_1 = Path(__file__).parent / "format_1"
OPTIONS = {
    "plain": {},
    "distinct": {"distinct_by": "text"},
    "keyed": {"distinct_by": len, "accept": lambda _, text: len(text) % 3 > 0, "suppress_tokens": [2]},
    "conditional": {"grammar": Grammar.regex(r" ?[a-m][a-z ]*"), "conditional": True},
    "adapted": {},
}


def call_of(name):
    """The model, the arguments that `extend` needs too, and the others."""
    model = AutoModelForSeq2SeqLM.from_pretrained(FORMAT_1 / "model")
    if name == "adapted":
        model = peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules=["v"])).eval()
        for weight in (each for each in model.parameters() if each.requires_grad):
            weight.data = (torch.arange(weight.numel()) % 3 / 4).view_as(weight)
    tokenizer = AutoTokenizer.from_pretrained(FORMAT_1 / "model")
    lines = (FORMAT_1 / "source.txt").read_text(encoding="utf-8").splitlines()[:2]
    inputs = {**tokenizer(lines, return_tensors="pt", padding=True), "tokenizer": tokenizer}
    return model, inputs | OPTIONS[name], {"seed": 0, "max_new_tokens": 4}
