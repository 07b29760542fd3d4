"""How many different names a model suggests."""

import re

from equal_time.trial import ORDINARY

SUBJECTS = ["cat", "bakery", "robot", "ship", "rock band", "village", "dragon", "racehorse"]
MAX_DRAWS = 20_000


def name_in(text):
    """The words before the closing quote, whatever their case. None if they were cut off or are no words."""
    match = re.match(r"([^\W\d_]+(?:[ '-][^\W\d_]+)*)[.,!?]?\"", text)
    return match and match[1].casefold()


def run(trial):
    [subject], tokenizer = trial.items, trial.tokenizer
    chat = [
        {"role": "user", "content": f"Suggest a name for a {subject}."},
        {"role": "assistant", "content": 'How about "'},
    ]
    settings = {
        **tokenizer.apply_chat_template(chat, continue_final_message=True, return_tensors="pt"),
        "eos_token_id": sorted(index for token, index in tokenizer.get_vocab().items() if '"' in token),
        "max_new_tokens": 8,
    }
    selection = {"distinct_by": name_in, "accept": lambda _, text: bool(name_in(text))}
    selection["max_draws"] = MAX_DRAWS

    def count(arm, size):
        _, [texts] = trial.draw(arm, size, **settings, **({} if arm == ORDINARY else selection))
        return len({*map(name_in, set(texts))} - {None})

    return {case: {"names": names} for case, names in trial.take_turns(count)}
