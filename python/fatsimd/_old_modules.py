"""Keeps old pickles opening. A pickle names a class by its module, and some of those have moved since."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

# By a module's name in a release: the names that pickles take from it, and the modules that have them now.
_MOVED = {
    "core.profiling": {},
    "core.profiling.profile": {
        "Profile": "tuning.profiles.profile",
        **dict.fromkeys(("Cost", "Rate", "Span"), "tuning.profiles.tables"),
    },
    "llm.generation": {"Generation": "llm.generate.results"},
    "llm.prompts": {"Prompt": "llm.generate.prompts"},
    "llm.references": {"Reference": "llm.load", "load_reference": "llm.model"},
    "llm.sampling": {"LogProbability": "llm.generate.sampler"},
    "llm.scoring": {"Score": "llm.generate.scores"},
}


def register() -> None:
    """Each old module gets an empty stand-in, which imports nothing until one of its names is asked for."""
    for old, homes in _MOVED.items():
        module = sys.modules[f"fatsimd.{old}"] = ModuleType(f"fatsimd.{old}")
        vars(module)["__getattr__"] = functools.partial(_find, homes)


def _find(homes: dict[str, str], name: str) -> Any:
    if name not in homes:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"fatsimd.{homes[name]}"), name)
