"""The model as a server offers it: named, bounded in memory, and warm."""

import contextlib
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fatsimd import _native
from fatsimd._errors import ArgumentError, Error, UnsupportedError
from fatsimd.core.machine import available_memory
from fatsimd.llm.generate.engine import Engine
from fatsimd.llm.generate.options import Options
from fatsimd.llm.generate.prompts import chat_prompt, digest_of
from fatsimd.llm.generate.scheduler import Scheduler
from fatsimd.llm.tuning.candidates import ReplanningRunner
from fatsimd.llm.tuning.plan_view import describe_plan
from fatsimd.llm.tuning.profiler import ProfilingRunner
from fatsimd.server.conversation import Manners, find_manners
from fatsimd.server.settings import MEBIBYTE, Settings

_PAGE = 128  # positions in a page of the KV cache
_KEPT_PER_SLOT = 3  # finished sequences in the prefix cache, as far as memory allows
_MOST_KV_MEMORY, _BLIND_KV_MEMORY = 8192 * MEBIBYTE, 2048 * MEBIBYTE
_BODY_BYTES_PER_TOKEN = 32
_TEXTS_TO_WARM = 4  # a tokenizer puts off building its whole table


@dataclass(frozen=True)
class Served:
    model: Engine
    settings: Settings
    name: str
    fingerprint: str  # changes with the files, their quantization and the numerics
    context: int
    kv_bytes: int
    body_bytes: int
    manners: Manners

    @property
    def profiler(self) -> ProfilingRunner | None:
        return self.model.runner if isinstance(self.model.runner, ProfilingRunner) else None

    def new_scheduler(self) -> Scheduler:
        slots = self.settings.slots
        return self.model.scheduler(slots, _KEPT_PER_SLOT * slots, self.kv_bytes)

    def describe_plan(self) -> dict[str, Any]:
        runner = self.model.runner
        replanner = runner.replanner if isinstance(runner, ReplanningRunner) else None
        plans = replanner.plan if replanner else self.model.plans
        return describe_plan(self.model.network, plans) | {"replanning": replanner and replanner.receipt()}


def make_served(model: Engine, settings: Settings) -> Served:
    kv_bytes = int(settings.kv_memory * MEBIBYTE) if settings.kv_memory else _default_kv_bytes()
    context = _context_within(model, kv_bytes)
    body_bytes = int((settings.max_body or 0) * MEBIBYTE) or MEBIBYTE + _BODY_BYTES_PER_TOKEN * context
    name, fingerprint = settings.name or _name_of(model), _warm_up(model)
    if settings.profile:
        model.runner = ReplanningRunner(model) if settings.replan else ProfilingRunner(model, sampled=True)
    return Served(model, settings, name, fingerprint, context, kv_bytes, body_bytes, find_manners(model))


def _default_kv_bytes() -> int:
    available = available_memory()
    return _BLIND_KV_MEMORY if available is None else min(available // 2, _MOST_KV_MEMORY)


def _context_within(model: Engine, kv_bytes: int) -> int:
    """Answers give way to each other when memory is short, so it is enough that the longest fits alone."""
    graph = model.network.graph
    cache = _native.Cache(graph.kv_format, 1, model.network.context, graph.kv_layers)
    cache.resize(0, 1)
    fitting, needed = kv_bytes // cache.nbytes * _PAGE, -(-model.network.context // _PAGE) * cache.nbytes
    advice = f"--kv-memory {-(-needed // MEBIBYTE)} holds all {model.network.context}"
    if not fitting:
        raise ArgumentError(f"{kv_bytes / MEBIBYTE:.3g} MiB of KV cache hold no token; {advice}")
    if fitting < model.network.context:
        note = (
            f"the context is cut to the {fitting} tokens that {kv_bytes / MEBIBYTE:.4g} MiB of KV cache hold"
        )
        warnings.warn(f"{note}; {advice}", stacklevel=2)
    return min(fitting, model.network.context)


def _name_of(model: Engine) -> str:
    """A repository's name, or the last part of a path."""
    name = model.checkpoint.name
    return Path(name).absolute().name.removesuffix(".gguf") if Path(name).exists() else name


def _warm_up(model: Engine) -> str:
    """Does what is only done once, so that no request waits for it. Returns the fingerprint."""
    for _ in range(_TEXTS_TO_WARM):
        model.tokenizer.tokenize("Hi")
    receipt = model.generate([0], Options(max_tokens=1)).receipt
    with contextlib.suppress(UnsupportedError):  # llguidance has no wheel for some systems
        model.generate([0], Options(max_tokens=0, regex="a"))
    try:
        chat_prompt(model.tokenizer, [{"role": "user", "content": "Hi"}])
    except Error as error:
        warnings.warn(f"/v1/chat/completions may not work: {error}", stacklevel=2)
    facts = receipt["model"]
    deciding = [receipt["numerics"], facts["digest"], facts["quant"], facts["kv_cache"]]
    return "fp_" + digest_of(deciding)[-12:]
