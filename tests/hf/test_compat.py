"""The contract with torch and transformers: each private name still exists, and one module uses them."""

import ast
import inspect
from pathlib import Path

import pytest
import torch
import transformers
from toys import tiny_llama, tiny_t5
from transformers import GenerationConfig, GenerationMixin
from transformers.generation import utils as generation_utils

import sbs_decode
from sbs_decode import rescore, sample
from sbs_decode.errors import IncompatibleVersionError
from sbs_decode.hf import compat

SOURCES = sorted(Path(sbs_decode.__file__).parent.rglob("*.py"))
IDS = torch.tensor([[3, 4]])
NAMED_TUPLE = {"_asdict", "_fields", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def names_in(path):
    """The private names that a module defines, and those that it reads on other objects or imports."""
    defined, used = set(), set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        match node:
            case (
                ast.FunctionDef(name)
                | ast.Name(name, ast.Store())
                | ast.Attribute(ast.Name("self"), name, ast.Store())
            ):
                defined.add(name)
            case ast.Attribute(_, name) | ast.Call(
                ast.Name("getattr" | "hasattr"), [_, ast.Constant(str(name)), *_]
            ):
                used.add(name)
            case ast.ImportFrom(str(module), names):
                used.update(module.split("."), (each.name for each in names))
    return set(filter(is_private, defined)), {
        name for name in used if is_private(name) or name == "currentframe"
    }


def test_no_other_module_reaches_into_a_library():
    found = {path: names_in(path) for path in SOURCES if path != Path(compat.__file__)}
    ours = NAMED_TUPLE.union(*(defined for defined, _ in found.values()))
    assert {path.name: used - ours for path, (_, used) in found.items() if used - ours} == {
        # These are sacrebleu's, and the corpus scores are tested against its own.
        "corpus.py": {"_compute_score_from_stats", "_extract_corpus_statistics"}
    }


def test_every_private_name_exists():
    model, processor = tiny_llama(), transformers.PrefixConstrainedLogitsProcessor(print, 1)
    owners = [model, model.config, processor, GenerationConfig, generation_utils, transformers.modeling_utils]
    owners += [transformers.masking_utils, transformers.Pipeline, torch._dynamo, torch._dynamo.config]
    owners += [torch.ops.aten, torch.ops.aten.mm.default]
    owners += [torch.overrides, torch.utils._python_dispatch]
    owners += [torch.ops.mkldnn] if torch.backends.mkldnn.is_available() else []
    calls = [node for node in ast.walk(ast.parse(inspect.getsource(compat))) if isinstance(node, ast.Call)]
    literals = [node.args[1] for node in calls if getattr(node.func, "id", "") in ("_get", "_overrides")]
    names = {each.value for each in literals if isinstance(each, ast.Constant)} | {*compat._REGISTRIES}
    assert len(names) > 20
    of_pipelines = {"_generate_kwargs", "_default_generation_config"}  # the test of pipelines needs them
    assert [name for name in names - of_pipelines if not any(hasattr(owner, name) for owner in owners)] == []


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("_reorder_cache", GenerationMixin._beam_search),
        ("_eos_token_tensor", GenerationMixin._prepare_special_tokens),
        ("prepared_logits_processor", GenerationMixin.generate),
        ("forward_params", transformers.Pipeline.forward),
    ],
)
def test_names_that_may_be_absent_are_still_in_use(name, place):
    assert name in inspect.getsource(place)


def test_a_compiled_forward_is_recognised():
    model = tiny_llama()
    assert not compat.is_compiled(model)
    model.forward = torch.compile(model.forward)
    assert compat.is_compiled(model)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (GenerationMixin, "_prefill"),
        (GenerationMixin, "_sample"),
        (GenerationMixin, "_update_model_kwargs_for_generation"),
        (GenerationConfig, "_get_default_generation_params"),
        (generation_utils, "MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL"),
    ],
)
def test_a_missing_name_is_an_error_that_names_the_tested_version(owner, name, monkeypatch):
    model = tiny_llama()
    monkeypatch.setattr(
        compat, "_get", lambda on, wanted, get=compat._get: get(None if wanted == name else on, wanted)
    )
    assert hasattr(owner, name)
    with pytest.raises(IncompatibleVersionError, match=rf"lacks `{name}`.*transformers 5\.27\.1"):
        sample(model, IDS, k=2, max_new_tokens=2)


def test_the_tested_versions_are_those_of_the_constraints():
    constraints = (Path(__file__).parents[2] / "constraints.txt").read_text(encoding="utf-8").split()
    assert all(each.replace(" ", "==") in constraints for each in compat.TESTED_VERSIONS.split(" and "))


def test_the_encoder_keeps_its_gradient_whatever_runs_it(monkeypatch):
    model = tiny_t5()
    samples = sample(model, IDS, k=2, max_new_tokens=2)

    @torch.no_grad()
    def generate(self, inputs, **kwargs):
        states = self.encoder(input_ids=inputs).last_hidden_state * 1
        encoded = transformers.modeling_outputs.BaseModelOutput(states)
        return GenerationMixin.generate(self, encoder_outputs=encoded, **kwargs)

    monkeypatch.setattr(type(model), "generate", generate)
    rescore(model, samples, IDS).sum().backward()
    assert all(weight.grad.any() for weight in model.encoder.parameters())


def test_a_pipeline_whose_frame_cannot_be_read_is_an_error():
    caller = {"__name__": "transformers.pipelines.renamed", "compat": compat}
    with pytest.raises(IncompatibleVersionError, match=r"Pipeline\.forward"):
        exec("compat.running_pipeline()", caller)
