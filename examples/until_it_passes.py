"""Draw Python expressions until two of them pass a checker, and never draw the same one twice.

The checker only parses the model's text and works out its arithmetic. It runs none of it as code.
"""

import ast
import operator

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sbs_decode

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGETS = [12, 20]
OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}


def value(node: ast.AST) -> int:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            return OPERATORS[type(op)](value(left), value(right))
    raise SyntaxError("not integer arithmetic")


def passes(index: int, text: str) -> bool:
    try:
        expression = ast.parse(text.strip(), mode="eval").body
        return isinstance(expression, ast.BinOp) and value(expression) == TARGETS[index]
    except (SyntaxError, ValueError):
        return False


model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
prompts = [f"assert 6 == 2 * 3\nassert 9 == 4 + 5\nassert {target} ==" for target in TARGETS]

samples = sbs_decode.sample(
    model,
    **tokenizer(prompts, return_tensors="pt", padding=True),
    k=2,
    seed=0,
    tokenizer=tokenizer,
    accept=passes,
    distinct_by="text",
    max_draws=100,
    max_new_tokens=8,
    stop_strings="\n",
)
solutions = [
    texts[:count] for texts, count in zip(samples.texts(tokenizer), samples.valid.sum(1), strict=True)
]
rates = samples.acceptance

for index, target in enumerate(TARGETS):
    low, high = (end[index] for end in rates.interval)
    print(f"{target} = {' = '.join(text.strip() for text in solutions[index])}")
    draws = samples.draws.valid[index].sum()
    print(f"  {draws} draws, pass rate {rates.value[index]:.2f} [{low:.2f}, {high:.2f}]")
    if samples.capped[index]:
        print("  max_draws was reached first")
