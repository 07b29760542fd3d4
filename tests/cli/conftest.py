import gzip
import json
import os
import shutil
import signal

import pytest
from tiny_commands import LINES, tiny_tokenizer
from toys import tiny_llama, tiny_t5
from transformers import WhisperConfig

from sbs_decode.cli import main
from sbs_decode.jobs.model import TextModel


@pytest.fixture(scope="module")
def tiny_models():
    return {"t5": tiny_t5(), "llama": tiny_llama(max_position_embeddings=32)}


@pytest.fixture(scope="module")
def saved_models(tiny_models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in tiny_models.items():
        model.save_pretrained(folder / name)
        tiny_tokenizer().save_pretrained(folder / name)
    for damage in ("no-tokenizer", "cut-off", "one-layer-short"):
        shutil.copytree(folder / "t5", folder / damage)
    for path in (folder / "no-tokenizer").glob("tokenizer*"):
        path.unlink()
    os.truncate(folder / "cut-off/model.safetensors", 100)
    tiny_t5(num_layers=3).config.save_pretrained(folder / "one-layer-short")
    WhisperConfig().save_pretrained(folder / "speech")
    (folder / "lines.txt").write_text("\n".join(LINES))
    (folder / "references.txt").write_text("\n".join(line[::-1] for line in LINES))
    (folder / "lines.gz").write_bytes(gzip.compress(b"a b"))
    (folder / "empty.txt").touch()
    return folder


@pytest.fixture
def command(saved_models, monkeypatch, capsys):
    """Run `sbs-decode` beside the saved models. Returns the status, stdout and stderr."""
    monkeypatch.chdir(saved_models)

    def command(*arguments):
        capsys.readouterr()
        try:
            status = main([*map(str, arguments)])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return command


@pytest.fixture
def run(command):
    """Run `sbs-decode sample`. Returns the status, the records and stderr."""

    def run(*arguments):
        status, out, err = command("sample", *arguments)
        return status, [json.loads(line) for line in out.splitlines()], err

    return run


@pytest.fixture
def searches(monkeypatch):
    """The lines of each batch that is searched. `searches.before(batch)` runs first, and may raise."""

    class Searches(list):
        def before(self, batch):
            pass

    found, sample = Searches(), TextModel.sample

    def watched(model, batch, *args, **kwargs):
        found.before(batch)
        found.append([prompt.line for prompt in batch])
        return sample(model, batch, *args, **kwargs)

    monkeypatch.setattr(TextModel, "sample", watched)
    return found


@pytest.fixture(autouse=True)
def no_progress_lines(monkeypatch):
    monkeypatch.setattr("sbs_decode.jobs.progress.FIRST_LINE_SECONDS", 300)


@pytest.fixture
def default_signals():
    """Whatever the tests were started under, such as nohup."""
    handlers = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: signal.SIG_DFL}
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    yield
    for number, handler in previous.items():
        signal.signal(number, handler)
