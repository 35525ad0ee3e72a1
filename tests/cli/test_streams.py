"""Control characters are text on a terminal, and unchanged anywhere else."""

import contextlib
import errno
import io
import json
import os
import subprocess
import sys

import pytest

import fatsimd
from children import COMMAND
from fatsimd.cli import main, streams

TITLE, SHOWN = "\x1b]0;x\x07", rb"\x1b]0;x\x07"
ESCAPES = ("-n", "3", "--logit-bias", "27=100")  # an answer of three ESC

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs a terminal")


def on_a_terminal(*words):
    screen, terminal = os.openpty()
    shown, env = b"", os.environ | {"TERM": "xterm"}
    streams = {"stdin": subprocess.DEVNULL, "stdout": terminal, "stderr": terminal}
    with subprocess.Popen([*COMMAND, *words], env=env, **streams):
        os.close(terminal)
        with contextlib.suppress(OSError):  # Linux's end of a terminal
            while data := os.read(screen, 1 << 16):
                shown += data
    os.close(screen)
    return shown


@posix_only
@pytest.mark.parametrize("command", [["run"], ["profile", "run", "--no-store"]])
def test_an_answer(tiny_gguf, command):
    words = *command, "Hi", "-m", tiny_gguf, *ESCAPES
    assert rb"\x1b" * 3 in (shown := on_a_terminal(*words)) and b"\x1b" not in shown
    piped = subprocess.run([*COMMAND, *words], capture_output=True, check=True)
    assert b"\x1b" * 3 in piped.stdout + piped.stderr


@posix_only
def test_errors_and_notes_but_not_the_progress_bar(tiny_gguf, tmp_path):
    receipt = fatsimd.load(tiny_gguf).generate("Hi", 1, record_prompt=True).receipt
    receipt["model"]["reference"] = TITLE
    (tmp_path / "r.json").write_text(json.dumps(receipt))
    assert SHOWN in (shown := on_a_terminal("replay", tmp_path / "r.json")) and b"\x1b" not in shown
    assert SHOWN in on_a_terminal("info", TITLE)
    for requests in '"a"', '"a"\n"b"':  # the second run notes that it resumes, while its bar is drawn
        (tmp_path / "in").write_text(requests)
        shown = on_a_terminal("batch", tmp_path / "in", tmp_path / TITLE, "-m", tiny_gguf, "-n", "1")
    assert b"resuming" in shown and shown.count(SHOWN) == 2 and b"\x1b]" not in shown and b"\x1b[" in shown


@pytest.mark.parametrize(
    ("writes", "allows_redraw", "shown"),
    [
        (["é\t模\r\n", "a\r", "\nb"], False, "é\t模\r\na\r\nb"),
        (["a\r", "b\rc", "\b\x7f\x9b\0"], False, r"a\x0db\x0dc\x08\x7f\x9b\x00"),
        (["\x1b[A", "\r50%"], False, r"\x1b[A\x0d50%"),
        (["\x1b[A", "\r50% \x1b[2J"], True, "\x1b[A\r50% \\x1b[2J"),
    ],
)
def test_line_ends_and_a_downloads_bar_stay(writes, allows_redraw, shown):
    stream = streams.text_only(screen := io.StringIO(), allows_redraw)
    for text in writes:
        stream.write(text)
    assert screen.getvalue() == shown


@pytest.mark.parametrize(("number", "is_closed"), [(errno.EINVAL, True), (errno.ENOSPC, False)])
def test_a_closed_pipe_as_windows_reports_it(monkeypatch, number, is_closed):
    class Failing(io.StringIO):
        def flush(self):
            raise OSError(number, os.strerror(number))

    with monkeypatch.context() as patch, contextlib.redirect_stdout(Failing()):
        patch.setattr(sys, "platform", "win32")
        with streams.standard_streams(), pytest.raises(OSError, match=r"\[Errno") as raised:
            print("text", flush=True)
    assert isinstance(raised.value, BrokenPipeError) == is_closed


def test_the_streams_are_given_back(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", terminal)
    assert main(["info"]) == 0 and sys.stdout is terminal
