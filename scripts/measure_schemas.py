"""Sample a function call for each schema of a JSON Lines file under the defaults, and validate the rows."""

import json
import time
from collections import Counter
from pathlib import Path

import measuring
from jsonschema import Draft202012Validator as DRAFT
from measuring import SMOLLM, print_table
from transformers import AutoTokenizer

import sbs_decode
from sbs_decode.errors import GrammarError


def main():
    parser = measuring.parser(__doc__)
    parser.add_argument("schemas", type=Path, help='lines with the fields "function" and "schema"')
    parser.add_argument("-k", type=int, default=2)
    args = parser.parse_args()
    print(measuring.describe(args), end="\n\n", flush=True)
    model = sbs_decode.optimize(measuring.load(SMOLLM, args.device, args.dtype, args.random_weights))
    tokenizer, totals = AutoTokenizer.from_pretrained(SMOLLM), Counter()

    def row(line):
        name, schema = (json.loads(line)[field] for field in ("function", "schema"))
        start = time.perf_counter()
        try:
            grammar = sbs_decode.Grammar.json_schema(schema)
        except GrammarError as error:
            totals["refused"] += 1
            return name, f"refused: {error}", *[""] * 4
        question = f"Write example arguments for the function {name}, as JSON that fits {json.dumps(schema)}"
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        ).to(args.device)
        samples = sbs_decode.sample(model, **inputs, k=args.k, seed=0, grammar=grammar, tokenizer=tokenizer)
        rows = samples.records(tokenizer)
        complete = [json.loads(each["text"]) for each in rows if not each["truncated"]]
        oracle = DRAFT(schema, format_checker=DRAFT.FORMAT_CHECKER)
        invalid = sum(not oracle.is_valid(each) for each in complete)
        counts = {"rows": len(rows), "cut off": len(rows) - len(complete), "invalid": invalid}
        totals.update(counts)
        kind = "conditional" if samples.settings["conditional"] else "masked"
        return name, kind, *counts.values(), f"{time.perf_counter() - start:.1f}"

    header = ["Function", "distribution", "rows", "cut off", "complete but invalid", "seconds"]
    print_table(header, map(row, measuring.read_lines(args.schemas)))
    print(", ".join(f"{name}: {totals[name]}" for name in ("refused", "rows", "cut off", "invalid")))


if __name__ == "__main__":
    main()
