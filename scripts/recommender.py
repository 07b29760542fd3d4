"""A small recommender: a T5 that reads the codes of a customer's last items and writes the next."""

import sys
import time

import numpy as np
import torch
import torch.nn.functional as F
from transformers import T5Config, T5ForConditionalGeneration

PAD, EOS, CODES, HISTORY = 0, 1, 256, 5


def as_tokens(codes):
    """`[N, L]`. Each position has its own tokens."""
    return torch.as_tensor(codes) + EOS + 1 + CODES * torch.arange(codes.shape[1])


def read(folder):
    """The tokens of the items, and each customer's items in order."""
    lines = (folder / "histories.txt").read_text().splitlines()
    histories = [[*map(int, line.split())] for line in lines]
    return as_tokens(np.loadtxt(folder / "items.txt", np.int64)), histories


def examples(items, histories):
    """The model's inputs for all but the last item of each history, and that item's tokens."""
    earlier = [history[-2::-1][:HISTORY] for history in histories]
    rows = torch.tensor([row + [-1] * (HISTORY - len(row)) for row in earlier])
    ids = items[rows].masked_fill(rows[..., None] < 0, PAD).flatten(1)
    return ids, items[[history[-1] for history in histories]]


def train(items, histories, steps):
    """Each customer's last item is held out."""
    torch.manual_seed(0)
    sizes = {"d_model": 128, "d_kv": 32, "d_ff": 512, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0}
    config = T5Config(vocab_size=EOS + 1 + CODES * items.shape[1], decoder_start_token_id=PAD, **sizes)
    model, start = T5ForConditionalGeneration(config), time.process_time()
    ids, targets = examples(items, [each[:end] for each in histories for end in range(2, len(each))])
    # T5's embeddings start about ten times as large as its other weights.
    others = [each for each in model.parameters() if each is not model.shared.weight]
    optimizer = torch.optim.AdamW([{"params": [model.shared.weight]}, {"params": others}])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [3e-2, 3e-3], steps, pct_start=0.1)
    for step in range(steps):
        batch = torch.randint(len(ids), (128,))
        loss = model(ids[batch], ids[batch] != PAD, labels=F.pad(targets[batch], (0, 1), value=EOS)).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 100 == 0 or step == steps - 1:
            print(
                f"step {step}: loss {loss.item():.2f}, {time.process_time() - start:.0f} s", file=sys.stderr
            )
    return model.eval()
