"""Choose the translation with the highest expected chrF against the model's own distribution."""

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import sbs_decode

NAME = "google-t5/t5-small"
SOURCES = ["We missed the last train, so we walked home.", "The soup needs a little more salt."]

model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
prompts = [f"translate English to French: {source}" for source in SOURCES]
inputs = tokenizer(prompts, return_tensors="pt", padding=True)

samples = sbs_decode.sample(model, **inputs, k=16, seed=0, temperature=0.5, max_new_tokens=32)
decisions = sbs_decode.minimum_bayes_risk(samples, samples.texts(tokenizer))

for source, decision in zip(SOURCES, decisions, strict=True):
    print(f"{source}\n  {decision.text} (chrF {decision.expected_utility:.1f} against the weighted sample)")
