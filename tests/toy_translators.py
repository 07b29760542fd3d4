"""Chains that translate, whose expected BLEU and chrF can be enumerated."""

from functools import cache

import sacrebleu
import torch
from toy_samples import expectation
from toys import EOS, markov_distribution, markov_model, random_logits

from sbs_decode import Samples
from sbs_decode.search.noise import root_keys
from sbs_decode.search.sequence_model import engine_of
from sbs_decode.strategies.stochastic_beam import stochastic_beam
from sbs_decode.strategies.watching import watching

PIECES = [" the", "", " cat", "s", " sat"]
METRICS = {"bleu": sacrebleu.sentence_bleu, "chrf": sacrebleu.sentence_chrf}
ONE, TWO = ("the cats sat the cat",), ("the cat sat", "sat the cats")
SENTENCE = ("ax bx cx dx ex fx gx hx ix jx",)
LENGTH, WORDS = 6, 10


class Pieces:
    """A tokenizer in which one word takes two tokens."""

    eos_token_id, unk_token_id = EOS, None

    def __call__(self, text_target, **options):
        words = {"the": [0], "cat": [2], "cats": [2, 3], "sat": [4]}
        return {"input_ids": [token for word in text_target.split() for token in words[word]]}

    def decode(self, ids, skip_special_tokens=False):
        return "".join(PIECES[token] for token in ids).strip()


def translator(seed=0):
    """A chain that leans towards the first reference."""
    logits = random_logits(len(PIECES), seed, scale=0.7)
    logits[[-1, 0, 2, 3, 4], [0, 2, 3, 4, 0]] += 1.5
    return logits


class Letters:
    """Token 2 is the first word of `SENTENCE`, 4 its second, and so on. Any other is a wrong word."""

    eos_token_id, unk_token_id = EOS, None

    def __call__(self, text_target, **options):
        return {"input_ids": [2 * (ord(word[0]) - 96) for word in text_target.split()]}

    def decode(self, ids, skip_special_tokens=False):
        words = {2 * place + 2: word for place, word in enumerate(SENTENCE[0].split())}
        return " ".join(words.get(token, f"Z{chr(0x400 + token)}") for token in ids if token != EOS)


def word_by_word(slip, stop=0.0, stray=0.0):
    """A chain that gets each word wrong with the chance `slip`.

    With the chance `stop` it ends after two words, and with the chance `stray` all of its words are wrong.
    """
    size = 2 + 4 * WORDS
    probs = torch.zeros(size + 1, size, dtype=torch.float64)
    right, astray = torch.tensor([1 - slip, slip]), 2 * WORDS + 2
    for token in range(2, astray - 2, 2):
        probs[token : token + 2, token + 2 : token + 4] = right
    for token in range(astray, size - 2, 2):
        probs[token : token + 2, token + 2 : token + 4] = 0.5
    probs[-1, 2:4], probs[-1, astray : astray + 2] = (1 - stray) * right, stray / 2
    probs[4:6] *= 1 - stop
    probs[4:6, EOS] = stop
    probs[probs.sum(1) == 0, EOS] = 1
    return probs.log()


def draw(logits, references, k, repeats, temperature=1.0, length=LENGTH, tokenizer=None):
    tokenizer = tokenizer or Pieces()
    engine = engine_of(markov_model(logits, length, temperature=temperature))
    search = watching(stochastic_beam, [references], tokenizer)
    samples = Samples.from_draw(search(engine, root_keys(0, 1, repeats), k), settings={"repeats": repeats})
    return samples, samples.texts(tokenizer)


@cache
def score(metric, text, references):
    return METRICS[metric](text, [*references]).score


def truth(logits, references, metric, temperature=1.0, length=LENGTH, tokenizer=None):
    decode = (tokenizer or Pieces()).decode
    distribution = markov_distribution(logits, length, temperature)
    return expectation(lambda tokens: score(metric, decode(tokens), references), distribution)
