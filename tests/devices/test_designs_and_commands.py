"""The designs and the commands on an accelerator."""

import json

import pytest
import stand_in
import torch
from tiny_commands import tiny_tokenizer
from toys import tiny_llama, tiny_t5

from sbs_decode import designs
from sbs_decode.cli import main

P = torch.tensor([0.1, 0.35, 0.9, 0.8, 0.25, 0.6])
KINDS = ["Brewer", "ConditionalPoisson", "GumbelTopK", "Pareto", "Pivotal", "Sampford", "Systematic"]


@pytest.mark.parametrize("kind", KINDS)
def test_designs(kind, device):
    def results(p):
        design = getattr(designs, kind)(p)
        drawn = design.sample([5], torch.Generator().manual_seed(0))
        totals = designs.horvitz_thompson(design, drawn, p.square())
        spread = designs.horvitz_thompson_variance(design, drawn, p.square(), "deville")
        return [each.cpu() for each in (drawn, design.marginals, totals, spread, designs.sigmoid_topk(p, 2))]

    torch.testing.assert_close(results(P.to(device)), results(P))


@pytest.mark.parametrize("command", [["sample", "-f", "in.txt"], ["evaluate", "in.txt", "in.txt"]])
@pytest.mark.parametrize("build", [tiny_llama, tiny_t5])
def test_the_commands_take_the_accelerator_by_default(command, build, device, tmp_path, monkeypatch, capsys):
    model, tokenizer, devices = build(), tiny_tokenizer(), set()
    monkeypatch.chdir(tmp_path)
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    (tmp_path / "in.txt").write_text("a b\nc\nb b a\n", encoding="utf-8")
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)

    def numbers(*options):
        assert (
            main(
                [
                    command[0],
                    "model",
                    *command[1:],
                    "-k",
                    "3",
                    "--seed",
                    "0",
                    "--max-new-tokens",
                    "5",
                    *options,
                ]
            )
            == 0
        )
        records = map(json.loads, capsys.readouterr().out.splitlines())
        return [
            each["bleu"]["value"] if "bleu" in each else each["samples"][2]["log_prob"] for each in records
        ]

    expected = numbers("--device", "cpu")
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, output: devices.add(output.device.type) if type(module) is torch.nn.Linear else None
    ):
        assert numbers() == pytest.approx(expected, abs=1e-3)
    assert devices == {stand_in.TYPE}
