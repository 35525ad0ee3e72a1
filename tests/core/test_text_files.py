"""Text files as people save them."""

import io
import sys
import types

import pytest

from fatsimd._errors import FileError
from fatsimd.core.text_files import read_lines, read_text

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


class Trickle(io.BytesIO):
    """A pipe that gives five bytes at a time, which cuts characters and CRLF."""

    def read1(self, size):
        return super().read1(5)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_any_encoding_mark_and_line_end(tmp_path, encoding):
    for first in ["plain", "модели", "一一一模型", "🦙\u2028é"]:
        text = f"{first}\n\n \t\n last"
        for mark in ["\ufeff", ""] if first.isascii() or encoding == "utf-8" else ["\ufeff"]:
            for end in ["\n", "\r\n", "\r"]:
                (tmp_path / "t").write_bytes((mark + text.replace("\n", end)).encode(encoding))
                assert read_text(tmp_path / "t") == text
                assert list(read_lines(tmp_path / "t")) == [(1, first), (4, " last")]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_standard_input_is_read_as_far_as_asked(monkeypatch, encoding):
    pipe = Trickle(("\ufeffab 🦙\r\n" * 20).encode(encoding))
    monkeypatch.setattr(sys, "stdin", types.SimpleNamespace(buffer=pipe))
    lines = read_lines("-")
    assert next(lines) == (1, "ab 🦙") and pipe.tell() < 40
    assert list(lines) == [(number, "ab 🦙") for number in range(2, 21)]


def test_a_short_first_line_does_not_wait_for_more(monkeypatch):
    pipe = types.SimpleNamespace(read1=lambda size, written=[b"hi\n"]: written.pop())
    monkeypatch.setattr(sys, "stdin", types.SimpleNamespace(buffer=pipe))
    assert next(read_lines("-")) == (1, "hi")


@pytest.mark.parametrize("text", ["", "a", "\n"])
def test_very_short_files(tmp_path, text):
    for encoding in ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]:
        (tmp_path / "t").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "t") == text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("one\r\ncafé au lait".encode("cp1252"), r"line 2 is not valid UTF-8 \(byte 0xE9\)"),
        ("one\rtwo\r🦙".encode()[:-1], "line 3 is not valid UTF-8"),
        ("one\ntwo".encode("utf-16")[:-1], "line 2 is not valid UTF-16"),
        (b"one\nstray \0 byte\n", "line 2 holds a NUL"),
        (b"one\n" + bytes(range(256)), "line 2 holds a NUL"),
    ],
)
def test_a_fault_names_its_line_after_the_good_ones(tmp_path, data, cause):
    (tmp_path / "bad.txt").write_bytes(data)
    lines = read_lines(tmp_path / "bad.txt")
    assert next(lines) == (1, "one")
    with pytest.raises(FileError, match=f"bad.txt: {cause}"):
        list(lines)


@pytest.mark.parametrize("encoding", ENCODINGS[1:3])
@pytest.mark.parametrize("text", ["модели и числа\n", "你好 world", "模型"])
def test_other_wide_text_without_a_mark_gets_the_cause(tmp_path, text, encoding):
    (tmp_path / "t").write_bytes(text.encode(encoding))
    with pytest.raises(FileError, match="without a byte-order mark; save the text as UTF-8"):
        read_text(tmp_path / "t")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_lines_before_a_late_fault_are_right(monkeypatch, encoding):
    data = "\ufeffone\ntwo\n\udc00 three\n".encode(encoding, "surrogatepass")
    monkeypatch.setattr(sys, "stdin", types.SimpleNamespace(buffer=Trickle(data)))
    lines = read_lines("-")
    assert [next(lines), next(lines)] == [(1, "one"), (2, "two")]
    with pytest.raises(FileError, match=r"line 3 is not valid .*another encoding;"):
        next(lines)


def test_what_cannot_be_read(tmp_path):
    for source in [tmp_path / "none", tmp_path, "a\0b"]:
        with pytest.raises(FileError, match="cannot be read"):
            read_text(source)
