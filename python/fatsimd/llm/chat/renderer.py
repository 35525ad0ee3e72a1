"""Turns messages into a prompt in which only the template has written control tokens.

Searching the messages for spellings is not enough: a template may join two messages, or delete a word from
the middle of one, and so complete a spelling. So the template runs a second time on messages in which the
characters that begin or end a control token are masked. If both prompts have the same control tokens, the
messages made none. Otherwise the masked prompt is the one that is cut, and the masks are taken off
afterwards.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

from fatsimd._errors import ArgumentError, UnsupportedError
from fatsimd.llm.tokenizer.splitter import Part, Splitter
from fatsimd.llm.tokenizer.vocabulary import Vocabulary

if TYPE_CHECKING:
    from fatsimd.llm.chat.template import Render

# A closed list, because some templates build a control token from the role.
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_FIRST_MASK = 0x20000  # rare ideographs: printable and without case, so filters and repr leave them alone
_MAX_NESTING = 64
_SHAPE = "give a list such as [{'role': 'user', 'content': 'Hi'}]"


def check_text(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise ArgumentError(f"{what} is of type {type(text).__name__}; give a str")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(
            f"{what} is not valid Unicode: character {error.start} is a lone surrogate; check its encoding"
        ) from None
    return str.__str__(text)


class Chat:
    """A model's chat templates, each compiled at its first use. Safe to share between threads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        if not vocabulary.template:
            raise UnsupportedError(
                f"{vocabulary.name}: has no chat template, so it is probably a base model; "
                "give it plain text (--raw, or generate), or use its instruct version"
            )
        controls = {text: token for text, token in vocabulary.added.items() if token.control}
        self._name, self._controls = vocabulary.name, Splitter(controls)
        self._template, self._tool_template = vocabulary.template, vocabulary.tool_template
        self._edges = {text[end] for text in controls for end in (0, -1)}
        self._defaults = {
            "tools": None,
            "documents": None,
            "add_generation_prompt": True,
            **vocabulary.template_tokens,
        }
        self._compiled: dict[str, Render] = {}

    def parts(
        self, messages: Sequence[Mapping[str, Any]], date: object, variables: Mapping[str, Any]
    ) -> list[Part]:
        """The prompt as plain texts and the ids of control tokens."""
        from fatsimd.llm.chat.dates import checked_moment, format_moment
        from fatsimd.llm.chat.template import compile_template

        if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
            raise ArgumentError(f"the messages are {messages!r:.60}; {_SHAPE}")
        checked = [checked_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
        clock = {"strftime_now": partial(format_moment, checked_moment(date))}
        source = self._tool_template if self._tool_template and variables.get("tools") else self._template
        if source not in self._compiled:
            self._compiled[source] = compile_template(self._name, source)
        if "developer" not in source:  # OpenAI's newer name for it, which a template would drop in silence
            checked = [m | {"role": "system"} if m["role"] == "developer" else m for m in checked]

        def render(given: Mapping[str, Any]) -> list[Part]:
            return list(self._controls.split(self._compiled[source]({**self._defaults, **given, **clock})))

        try:
            return self._guarded(render, source, checked, variables)
        except ArgumentError as error:
            # Beside tool calls OpenAI's content is null. Some templates want that, and others only a str.
            if "None" not in str(error) or all(m.get("content") is not None for m in checked):
                raise
        emptied = [m | {"content": m.get("content") or ""} for m in checked]
        return self._guarded(render, source, emptied, variables)

    def _guarded(
        self,
        render: Callable[[Mapping[str, Any]], list[Part]],
        source: str,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
    ) -> list[Part]:
        def parts(convert: Callable[[str], str]) -> list[Part]:
            given = {key: _plain(value, convert, key) for key, value in variables.items()}
            given["messages"] = [
                {
                    key: value if key == "role" else _plain(value, convert, f"messages[{index}][{key!r}]")
                    for key, value in message.items()
                }
                for index, message in enumerate(messages)
            ]
            return render(given)

        seen: set[str] = set()

        def note(text: str) -> str:
            seen.update(text)
            return text

        direct = parts(note)
        edges = seen & self._edges
        if not edges:
            return direct
        unused = (mask for mask in count(_FIRST_MASK) if chr(mask) not in seen and chr(mask) not in source)
        masks = {ord(edge): next(unused) for edge in sorted(edges)}
        masked = parts(lambda text: text.translate(masks))
        if _ids(direct) == _ids(masked):
            return direct
        unmask = {mask: edge for edge, mask in masks.items()}
        return [part.translate(unmask) if isinstance(part, str) else part for part in masked]


def _ids(parts: list[Part]) -> list[int]:
    return [part for part in parts if isinstance(part, int)]


def checked_message(message: object, what: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or "role" not in message:
        raise ArgumentError(f"{what} is {message!r:.60}, which has no role; {_SHAPE}")
    role, content = message["role"], message.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        raise ArgumentError(f"{what} has the role {role!r:.40}; use one of {', '.join(_ROLES)}")
    if isinstance(content, list | tuple):
        # Joined as vLLM and llama.cpp join them.
        content = "\n".join(_part_text(part, f"{what}['content'][{at}]") for at, part in enumerate(content))
        message = {**message, "content": content}
    if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise ArgumentError(f"{what} has the content {content!r:.60}; give its text as a str")
    if not all(isinstance(key, str) and key.isidentifier() for key in message):
        raise ArgumentError(f"{what} has a key that is not a plain name; {_SHAPE}")
    return {**message, "role": _ROLES[_ROLES.index(role)]}


def _part_text(part: object, what: str) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise ArgumentError(f"{what} is a part of the type {kind!r:.40}, but the model takes only text")
    raise ArgumentError(f"{what} is {part!r:.60}; give a part such as {{'type': 'text', 'text': 'Hi'}}")


def _plain(value: object, convert: Callable[[str], str], what: str, depth: int = 0) -> Any:
    """A copy made of JSON's types only, so that a template reaches no other object's methods."""
    if depth > _MAX_NESTING:
        raise ArgumentError(f"{what} nests more than {_MAX_NESTING} deep; flatten it")
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, str):
        return convert(check_text(value, what))
    if isinstance(value, list | tuple):
        return [_plain(item, convert, what, depth + 1) for item in value]
    if isinstance(value, Mapping):
        return {
            convert(check_text(key, f"a key in {what}")): _plain(item, convert, what, depth + 1)
            for key, item in value.items()
        }
    raise ArgumentError(f"{what} holds a value of type {type(value).__name__}; use only what JSON can hold")
