import errno
import gzip

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save_file
from sample_kinds import (
    KINDS,
    assert_identical,
    assert_same_draws,
    every_extendable_kind,
    every_kind,
    with_every_field,
)
from saved_samples import FORMAT_1, call_of
from transformers import WatermarkingConfig

from sbs_decode import Samples, extend, sample
from sbs_decode.errors import InputError, InputTypeError
from sbs_decode.samples import storage

PLAIN = KINDS["plain"]
SAVED = sorted(FORMAT_1.parent.glob("format_*/samples-*"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "samples.safetensors"


def reloaded(samples, path):
    samples.save(path)
    return Samples.load(path)


def test_every_field_survives(path):
    samples = with_every_field()
    assert_identical(reloaded(samples, str(path)), samples)
    assert_identical(reloaded(samples.select([]), path), samples.select([]))


@every_kind
def test_a_loaded_sample_is_the_saved_one(kind, path):
    samples = kind.draw()
    assert_identical(reloaded(samples, path), samples)


@every_extendable_kind
def test_a_loaded_sample_can_be_extended(kind, path):
    assert_same_draws(extend(kind.model, reloaded(kind.draw(), path), **kind.inputs(), n=2), kind.draw(k=5))


@pytest.mark.parametrize(
    "options",
    [
        {"sequence_bias": {(3, 4): 1.5, (2,): -float("inf")}},
        {"exponential_decay_length_penalty": (1, 1.5), "bad_words_ids": [[3, 3]]},
        {"eos_token_id": torch.tensor([1, 2]), "top_p": np.float64(0.9)},
        {"watermarking_config": WatermarkingConfig(bias=1.5, hashing_key=7)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_settings_that_json_lacks_come_back(options, path):
    loaded, expected = reloaded(PLAIN.draw(**options), path), PLAIN.draw(k=5, **options)
    for passed_again in ({}, options):
        assert_same_draws(extend(PLAIN.model, loaded, **PLAIN.inputs(), n=2, **passed_again), expected)


@pytest.mark.parametrize("file", SAVED, ids=lambda file: file.parent.name + file.stem)
def test_files_of_every_format_version_hold_todays_rows_and_extend(file):
    model, inputs, settings = call_of(file.stem.removeprefix("samples-"))
    loaded = Samples.load(file)
    k = loaded.valid.shape[1]
    assert_same_draws(loaded, sample(model, **inputs, **settings, k=k))
    assert_same_draws(extend(model, loaded, **inputs, n=2), sample(model, **inputs, **settings, k=k + 2))


def test_a_loaded_sample_outlives_its_file(path):
    samples = PLAIN.draw()
    loaded = reloaded(samples, path)
    path.write_bytes(bytes(path.stat().st_size))
    assert_identical(loaded, samples)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    KINDS["distinct"].draw().save(path := tmp_path_factory.mktemp("saved") / "samples")
    return path


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=200)
@given(share=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7))
def test_any_damage_is_noticed(saved, path, share, bit):
    data = saved.read_bytes()
    place = int(share * len(data))
    for damaged in (data[:place], data[:place] + bytes([data[place] ^ 1 << bit]) + data[place + 1 :]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=path.name):
            Samples.load(path)


def test_foreign_files_are_named(saved, path):
    with pytest.raises(InputError, match=r"is a safetensors file, but was not written by `Samples\.save`"):
        Samples.load(FORMAT_1 / "model" / "model.safetensors")
    torch.save({"tokens": torch.ones(3)}, path)
    for content in (
        path.read_bytes(),
        gzip.compress(saved.read_bytes()),
        (FORMAT_1 / "source.txt").read_bytes(),
    ):
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"is damaged, or was not written by `Samples\.save`"):
            Samples.load(path)
    with pytest.raises(InputError, match="holds only scores"):
        Samples.load(FORMAT_1 / "evaluate.jsonl")
    with pytest.raises(FileNotFoundError, match="missing"):
        Samples.load(path.with_name("missing"))
    with pytest.raises(IsADirectoryError):
        Samples.load(path.parent)


@pytest.mark.parametrize(
    ("version", "message"),
    [("3", "format version 3, and this release reads up to 2"), ("2", "`novelty`, which is")],
)
def test_a_file_from_a_later_release_is_not_half_read(version, message, path):
    PLAIN.draw().save(path)
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        metadata = file.metadata() | {"format_version": version}
    tensors["novelty"] = torch.ones(4)
    del metadata["checksum"]
    save_file(tensors, path, metadata | {"checksum": storage._checksum(tensors, metadata)})
    with pytest.raises(InputError, match=message):
        Samples.load(path)


def test_a_failed_save_leaves_the_earlier_file(path, monkeypatch):
    earlier, later = PLAIN.draw(), PLAIN.draw(k=5)
    earlier.save(path)

    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full_disk)
        with pytest.raises(OSError, match=f"No space left on device: .*{path.name}"):
            later.save(path)
    later.settings["note"] = object()
    with pytest.raises(InputTypeError, match="`note` cannot be saved"):
        later.save(path)
    assert_identical(Samples.load(path), earlier)
    assert [*path.parent.iterdir()] == [path]


def test_saving_makes_folders_follows_links_and_replaces_only_files(path, tmp_path):
    path.symlink_to(target := tmp_path / "new" / "samples")
    PLAIN.draw().save(path)
    assert path.is_symlink()
    assert Samples.load(target).valid.shape == (4, 3)
    with pytest.raises(InputError, match="is a folder"):
        PLAIN.draw().save(tmp_path)
