import argparse
import contextlib
import importlib
import io
import sys
from collections.abc import Iterator
from itertools import repeat, takewhile
from typing import Any

from fatsimd._errors import ArgumentError, ContextLengthError
from fatsimd.cli import generation
from fatsimd.cli.common import add_model_options, open_engine
from fatsimd.core.text_files import read_lines
from fatsimd.llm.generate.prompts import Prompt
from fatsimd.llm.model import Model

Messages = list[dict[str, str]]

_HELP = (
    "Ctrl-C stops an answer; /clear forgets the conversation; /exit or Ctrl-D leaves. "
    'Put """ on a line before and after a message of several lines.'
)
_FENCE = '"""'
_ANSWER_ROOM = 256  # tokens, or a quarter of a small context


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _HELP
    add_model_options(parser)
    generation.add_options(parser, None)


def run(arguments: argparse.Namespace) -> int:
    options, system = generation.options_of(arguments), generation.first_messages(arguments)
    model = Model(open_engine(arguments))
    empty = model.chat_prompt([*system, _message("user", "")], date=arguments.date)
    model.stream(empty, **options).close()  # so that options which would fail every turn fail now
    is_terminal = sys.stdin is not None and sys.stdin.isatty()
    if is_terminal:
        print(_HELP, file=sys.stderr)
    history: Messages = []
    status = 0
    for text in _typed() if is_terminal else _piped():
        if text.strip() == "/exit":
            break
        if text.strip() == "/help":
            print(_HELP, file=sys.stderr)
            continue
        if text.strip() == "/clear":
            history = []
            continue
        try:
            history, prompt = _fit_to_context(
                model, system, [*history, _message("user", text)], arguments.date
            )
            history.append(_message("assistant", _answer(model, prompt, options)))
        except ArgumentError as error:
            print(f"fatsimd: {error}", file=sys.stderr)
            status = int(not is_terminal)
        except KeyboardInterrupt:  # before the answer began, or a second time
            print("\n[stopped]", file=sys.stderr)
        if len(history) % 2:  # the last message got no answer
            history.pop()
    return status


def _message(role: str, text: str) -> dict[str, str]:
    return {"role": role, "content": generation.decoded(text)}


def _fit_to_context(
    model: Model, system: Messages, turns: Messages, date: str | None
) -> tuple[Messages, Prompt]:
    """Drops the older half of the turns at once, since every drop makes the cached prefix useless."""
    room, kept = model.context - min(_ANSWER_ROOM, model.context // 4), turns
    while len((prompt := model.chat_prompt(system + kept, date=date)).ids) > room and len(kept) > 1:
        kept = kept[max(len(kept) // 4, 1) * 2 :]
    if len(prompt.ids) >= model.context:
        raise ContextLengthError(
            f"this message needs {len(prompt.ids)} tokens, but the context holds {model.context}; shorten it"
        )
    if forgotten := len(turns) - len(kept):
        print(f"note: the context is full, so the first {forgotten} messages are forgotten", file=sys.stderr)
    return kept, prompt


def _answer(model: Model, prompt: Prompt, options: dict[str, Any]) -> str:
    """As much as was shown, if Ctrl-C stops it."""
    pieces = []
    with contextlib.closing(model.stream(prompt, **options)) as stream:
        try:
            for piece in stream:
                pieces.append(piece)
                print(piece, end="", flush=True)
            note = generation.summary(stream.finish())
        except KeyboardInterrupt:
            note = "stopped"
    print(flush=True)
    print(f"[{note}]", file=sys.stderr, flush=True)
    return "".join(pieces)


def _piped() -> Iterator[str]:
    """A message on each line, or between two fences."""
    lines = read_lines("-")
    for start, line in lines:
        if line.strip() != _FENCE:
            yield line
            continue
        fenced = ""
        for number, inner in lines:
            if inner.strip() == _FENCE:
                break
            fenced += "\n" * (number - start) + inner  # read_lines skips blank lines
            start = number
        yield fenced.lstrip("\n")


def _typed() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # gives `input` line editing and a history
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    while True:
        try:
            if (text := _ask("> ")).strip() == _FENCE:
                text = "\n".join(takewhile(lambda line: line.strip() != _FENCE, map(_ask, repeat(". "))))
        except KeyboardInterrupt:
            print("\n/exit or Ctrl-D leaves.", file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return
        else:
            if text.strip():
                yield text


def _ask(prompt: str) -> str:
    """The prompt must not end up among the answers when those go to a file."""
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)
    return input()
