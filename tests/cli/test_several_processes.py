import json

import pytest
import torch
from launching import accelerate_launch, as_two_machines

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def one_thread():
    """The number of threads can change the model's rounding."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_two_processes_print_the_records_of_one_with_one_random_seed(command):
    arguments = ["sample", "llama", "-f", "lines.txt", "--batch-size", 2]
    done = accelerate_launch(*arguments)
    assert done.returncode == 0, done.stderr
    seed = json.loads(done.stdout.splitlines()[0])["settings"]["seed"]
    assert done.stdout == command(*arguments, "--seed", seed)[1]


def test_two_machines_finish_the_file_that_one_began(command, tmp_path):
    arguments = ["evaluate", "t5", "lines.txt", "references.txt", "-k", 3, "--batch-size", 1, "-o"]
    main, other = tmp_path / "main", tmp_path / "other"
    command(*arguments, main)
    whole = main.read_bytes()
    main.write_bytes(whole[: len(whole) // 5])
    ended = as_two_machines([*arguments, main], [*arguments, other])
    assert [(status, out) for status, out, _ in ended] == [(0, "")] * 2, ended
    assert (main.read_bytes(), other.exists()) == (whole, False)


def test_a_machine_with_other_data_and_another_model_is_refused(command):
    ended = as_two_machines(["sample", "t5", "-f", "lines.txt"], ["sample", "llama", "-f", "references.txt"])
    for status, out, err in ended:
        assert (status, out) == (1, "")
        assert "process 1 was given a different run: model_revision is 'sha256:" in err
        assert "inputs_digest is" in err


def test_a_process_that_fails_ends_the_others(command):
    main, other = as_two_machines(["sample", "t5", "-f", "lines.txt"], ["sample", "t5", "-f", "missing.txt"])
    assert (main[0], other[0]) == (1, 1)
    assert main[2].splitlines()[-1].startswith("sbs-decode: error: another process of this run has stopped")
    assert "missing.txt: No such file" in other[2]
