"""A neural metric for `sbs-decode score --metric similarity:cosine`, run from this folder."""

from functools import cache

import torch
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"


@cache
def load():
    return AutoModel.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)


@torch.no_grad()
def embed(texts):
    model, tokenizer = load()
    inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    return (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)


def cosine(texts, references, sources):
    return torch.cosine_similarity(embed(texts), embed(references)).clamp(-1, 1)


cosine.bounds = (-1, 1)
