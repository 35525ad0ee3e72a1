"""Reads a model's hyperparameters, which are whatever its file says, as checked values."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fatsimd._errors import FileError, UnsupportedError
from fatsimd.core.checks import LARGEST_DIMENSION

_LARGEST_HEAD = 4096
_MOST_LAYERS = 4096


@dataclass(frozen=True)
class Settings:
    model: str  # for messages
    stored: Mapping[str, Any]
    prefix: str = ""  # of every key: "llama." in a GGUF
    _read: set[str] = field(default_factory=set)

    def get(self, key: str) -> Any:
        """Unchecked; None if it is missing."""
        self._read.add(self.prefix + key)
        return self.stored.get(self.prefix + key)

    def _get(self, key: str, default: Any) -> Any:
        value = self.get(key)
        if value is None and default is None:
            raise FileError(
                f"{self.model}: the setting {self.prefix}{key} is missing; "
                "convert or download the model again"
            )
        return default if value is None else value

    def _wrong(self, key: str, value: Any, right: str) -> FileError:
        return FileError(f"{self.model}: the setting {self.prefix}{key} is {value!r:.40}; it must be {right}")

    def count(self, key: str, default: int | None = None) -> int:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 1 <= value <= LARGEST_DIMENSION or value != int(value):
            raise self._wrong(key, value, "a positive whole number")
        return int(value)

    def optional_count(self, key: str) -> int:
        """0 stands for none, which a file may also say with null or by silence."""
        return self.count(key) if self.get(key) else 0

    def _at_most(self, value: int, limit: int, what: str) -> int:
        if value > limit:
            raise UnsupportedError(f"{self.model}: {what} of {value} is over the limit of {limit}")
        return value

    def head_size(self, key: str, default: int) -> int:
        return self._at_most(self.count(key, default), _LARGEST_HEAD, "a head size")

    def layers(self, key: str) -> int:
        return self._at_most(self.count(key), _MOST_LAYERS, "a layer count")

    def positive(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if not _is_positive(value):
            raise self._wrong(key, value, "a positive number")
        return float(value)

    def optional(self, key: str) -> float:
        """A positive number, or 0 for none."""
        return self.positive(key) if self.get(key) else 0.0

    def positives(self, key: str, length: int) -> list[float]:
        values = self._get(key, None)
        if not isinstance(values, list) or len(values) != length or not all(map(_is_positive, values)):
            raise self._wrong(key, values, f"a list of {length} positive numbers")
        return values

    def indices(self, key: str) -> list[int]:
        values = self._get(key, [])
        if not isinstance(values, list) or any(type(value) is not int for value in values):
            raise self._wrong(key, values, "a list of whole numbers")
        return values

    def one_of(self, key: str, *supported: Any) -> Any:
        """The first of `supported` stands for a missing value too."""
        value = self.get(key)
        return supported[0] if value is None else self._supported(key, value, supported)

    def by_layer(self, key: str, layers: int, *supported: Any) -> list[Any]:
        """One of `supported` for each layer. Empty if the setting is missing."""
        values = self._get(key, ())
        if values != () and (not isinstance(values, list) or len(values) < layers):
            raise self._wrong(key, values, f"a list with an entry for each of the {layers} layers")
        return [self._supported(key, value, supported) for value in values[:layers]]

    def _supported(self, key: str, value: Any, supported: tuple[Any, ...]) -> Any:
        if value not in supported:
            known = ", ".join(map(repr, supported))
            raise UnsupportedError(
                f"{self.model}: {self.prefix}{key} = {value!r:.60} is not supported; only {known}"
            )
        return value

    def section(self, key: str) -> "Settings":
        value = self.get(key) or {}
        if not isinstance(value, Mapping):
            raise self._wrong(key, value, "an object")
        return Settings(f"{self.model}: {key}", value)

    def with_defaults(self, **defaults: Any) -> "Settings":
        """For a config.json, which leaves out what its class assumes. A null in it stays."""
        return replace(self, stored={**defaults, **self.stored})

    def overriding(self, **values: Any) -> "Settings":
        return replace(self, stored={**self.stored, **values})

    def check_all_read(self) -> None:
        """A key of a GGUF's architecture that nothing reads is a feature that would silently be missing."""
        for key in self.stored:
            if key.startswith(self.prefix) and key not in self._read and (value := self.stored[key]):
                raise UnsupportedError(f"{self.model}: {key:.100} = {value!r:.60} is not supported")


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 1e-38 < value < 1e38
