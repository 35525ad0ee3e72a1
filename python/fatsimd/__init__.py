"""Kernels for every instruction set, with the same bits on all, and language models, `exact` and `dsp`."""

import importlib
from typing import TYPE_CHECKING, Any

from fatsimd import _old_modules
from fatsimd._errors import Error

if TYPE_CHECKING:
    from fatsimd.arrays import Matrix, from_blocks, matmul, quantize
    from fatsimd.core.events import subscribe
    from fatsimd.core.events.receivers import audit_log, webhook
    from fatsimd.core.machine import isa
    from fatsimd.llm.generate.results import Generation
    from fatsimd.llm.model import Model, load
    from fatsimd.llm.tokenizer.load import load_tokenizer
    from fatsimd.tuning.profiles.profile import Profile

__all__ = [
    "Error",
    "Generation",
    "Matrix",
    "Model",
    "Profile",
    "audit_log",
    "from_blocks",
    "isa",
    "load",
    "load_tokenizer",
    "matmul",
    "quantize",
    "subscribe",
    "webhook",
]

# Imported at first use: `import fatsimd` must be quick, and must work where NumPy does not.
_HOMES = {
    "Generation": "llm.generate.results",
    "Matrix": "arrays",
    "Model": "llm.model",
    "Profile": "tuning.profiles.profile",
    "audit_log": "core.events.receivers",
    "from_blocks": "arrays",
    "isa": "core.machine",
    "load": "llm.model",
    "load_tokenizer": "llm.tokenizer.load",
    "matmul": "arrays",
    "quantize": "arrays",
    "subscribe": "core.events",
    "webhook": "core.events.receivers",
}

_old_modules.register()


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("fatsimd._native").version()
    if name not in _HOMES:
        raise AttributeError(f"module 'fatsimd' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"fatsimd.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
