import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sbs_decode.jobs import files as textfiles
from sbs_decode.jobs.files import read_aligned, read_lines


@pytest.fixture
def saved(tmp_path):
    def save(content, name="données d'été.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "content",
    [
        "café\n\n=1+1\n",
        "café\n\n=1+1",
        "café\r\n\r\n=1+1\r\n",
        "café\r\r=1+1\r",
        "café\r\n\n=1+1\n",
        "\ufeffcafé\n\n=1+1\n",
        "\ufeffcafé\n\n\ufeff=1+1\n",
        "café \n\t\n=1+1\n\n\n",
    ],
)
def test_files_read_alike_however_they_were_saved(saved, content):
    assert read_lines(saved(content)) == ["café", "", "=1+1"]


@pytest.mark.parametrize("inside", "\u2028\u2029\x85\xa0\x0b\x0c\x1c\r")
def test_only_line_ends_split(saved, inside):
    assert read_lines(saved(f"a{inside}b\nc\n")) == [f"a{inside}b", "c"]


_LINES = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n\ufeff")).map(str.rstrip)


@given(st.lists(_LINES), st.sampled_from(["\n", "\r\n"]), st.sampled_from(["utf-8", "utf-16"]))
def test_any_lines_come_back_from_standard_input(lines, line_end, encoding):
    lines = [*lines, "last"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(line_end.join(lines).encode(encoding))))
        assert read_lines("-", encoding) == lines


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_must_be_named(saved, encoding):
    lines = ["tea", "coffee" if encoding == "utf-16-le" else "café"]
    path = saved("\n".join(lines).encode(encoding))
    with pytest.raises(ValueError, match=r"été\.txt is not utf-8 .* `encoding`"):
        read_lines(path)
    assert read_lines(path, encoding) == lines


@pytest.mark.parametrize("content", ["", "\ufeff", " \r\n\n"])
def test_an_empty_file_is_refused(saved, content):
    with pytest.raises(ValueError, match=r"été\.txt is empty"):
        read_lines(saved(content))


def test_a_file_past_the_limit_is_refused(saved, monkeypatch):
    monkeypatch.setattr(textfiles, "MAX_BYTES", 3)
    assert read_lines(saved("abc")) == ["abc"]
    with pytest.raises(ValueError, match="larger than the limit"):
        read_lines(saved("abcd"))


def test_blank_lines_keep_files_aligned(saved):
    paths = [saved("\nb\nc\n", "source"), saved("x\r\n\r\nz\r\n\r\n", "reference")]
    assert read_aligned(paths) == [["", "b", "c"], ["x", "", "z"]]


@pytest.mark.parametrize("second", ["y\n\n", "y\r\n\r\n", "y\r\r", "y\n ", "y\n\n\n\n"])
def test_a_blank_last_line_counts_if_another_file_has_text_there(saved, second):
    paths = [saved("a\nb", "source"), saved("x\nz\n\n", "first"), saved(second, "second")]
    assert read_aligned(paths) == [["a", "b"], ["x", "z"], ["y", ""]]


def test_different_line_counts_are_both_given(saved):
    with pytest.raises(ValueError, match=r"source has 3 and .*reference has 2"):
        read_aligned([saved("a\nb\nc\n", "source"), saved("x\nz\n", "reference")])
