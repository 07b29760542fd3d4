import shutil

import peft
import pytest
import torch
from tiny_commands import ids, tiny_tokenizer
from toys import model_distribution, tiny_llama
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM


def save_adapter(base, folder, tokenizer=None):
    """Returns the model with the adapter merged in."""
    is_t5 = base.name == "t5"
    model = (AutoModelForSeq2SeqLM if is_t5 else AutoModelForCausalLM).from_pretrained(str(base))
    torch.manual_seed(0)
    if tokenizer:
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    task = "SEQ_2_SEQ_LM" if is_t5 else "CAUSAL_LM"
    model = peft.get_peft_model(model, peft.LoraConfig(task_type=task, r=2, init_lora_weights=False))
    model.save_pretrained(folder, save_embedding_layers=bool(tokenizer))
    return model.merge_and_unload().eval()


@pytest.mark.parametrize(("name", "adds_token"), [("t5", False), ("llama", False), ("llama", True)])
def test_an_adapter_folder_gives_the_adapted_distribution(run, saved_models, tmp_path, name, adds_token):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["d"])
    merged = save_adapter(saved_models / name, tmp_path, tokenizer if adds_token else None)
    status, [record], err = run(tmp_path, "a b", "-k", 50, "--max-new-tokens", 2, "--distinct", "tokens")
    assert (status, err) == (0, "")
    found = {tuple(each["tokens"]): each["log_prob"] for each in record["samples"]}
    assert found == pytest.approx(model_distribution(merged, ids("a b"), 2), abs=1e-4)
    assert any("d" in each["text"] for each in record["samples"]) == adds_token
    assert record["model_revision"].endswith(" on " + run(name, "a", "-k", 1)[1][0]["model_revision"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda base: (base.parent / "adapter/adapter_model.safetensors").unlink(), "has no adapter_model"),
        (shutil.rmtree, "its base model is"),
        (lambda base: tiny_llama(hidden_size=32).save_pretrained(base), "does not fit its base model"),
        (lambda base: tiny_llama(num_hidden_layers=3).save_pretrained(base), "does not fit its base model"),
    ],
)
def test_an_adapter_without_its_own_base_is_refused(run, tmp_path, change, cause):
    base = shutil.copytree("llama", tmp_path / "base")
    save_adapter(base, tmp_path / "adapter")
    change(base)
    status, records, err = run(tmp_path / "adapter", "a")
    assert (status, records, err.count("\n")) == (1, [], 1)
    assert cause in err
