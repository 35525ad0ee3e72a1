"""Runs a model in a child process, and prints what it saw. It judges nothing."""

import functools
import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Callable

from fatsimd import _native
from fatsimd._errors import Error
from fatsimd.devtools.bench.report import Record
from fatsimd.devtools.gate.verdict import CANNOT_JUDGE
from fatsimd.llm.graph.causal import Context
from fatsimd.llm.model import Model, load
from fatsimd.llm.tuning import tuner
from fatsimd.llm.weights.identity import stamp
from fatsimd.tuning.settings import SHAPES, Setting

# Few, because the scalar reference runs them too.
_PROMPT_TOKENS, _STEPS = 12, 2

Reload = Callable[[], Model]


def _seen(model: Model) -> Record:
    digest = hashlib.sha256()
    context = Context(model._engine.network, model._engine.plans.main)
    tokens = [index * 7919 % len(context.last_logits) for index in range(_PROMPT_TOKENS + _STEPS)]
    context.feed(tokens[:_PROMPT_TOKENS])
    digest.update(context.last_logits)
    for token in tokens[_PROMPT_TOKENS:]:
        context.step(token)
        digest.update(context.last_logits)
    report = context.run.report()
    return {
        "digest": digest.hexdigest()[:16],
        "threads": report["threads"],
        "kernels": sorted({line["effective"] for line in report["kernels"]}),
        "choices": model._engine.provenance["tuning"]["choices"],
    }


def observe(model: Model, _: Reload) -> Record:
    identity = model._engine.identity
    return _seen(model) | {"model": [identity.digest["digest"], identity.facts["quant"]]}


def switches(model: Model, _: Reload) -> Record:
    """Switches each vector kernel that the model uses off and on again, under the loaded model."""
    seen = {}
    for kernel in _seen(model)["kernels"]:
        if not kernel.endswith(".scalar"):
            _native.switch(kernel, False)
            seen[kernel] = _seen(model)
            _native.switch(kernel, True)
    return {"off": seen, "restored": _seen(model)}


def tunings(model: Model, reload: Reload) -> Record:
    """Stores two tunings that differ, and takes them back."""
    site = next(each.site for each in model._engine.network.graph.operations if each.name == "matmul")
    seen: Record = {"untuned": _seen(model)}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FATSIMD_CACHE"] = folder  # other witnesses must not find these
        os.environ["FATSIMD_TUNE"] = "off"  # which also skips the check at first use, and so its choices
        seen["untuned_off"] = _seen(reload())
        del os.environ["FATSIMD_TUNE"]
        for name, shape in zip(("first", "second"), SHAPES, strict=True):
            tuner.adopt(model._engine, {shape: {site: Setting(isa="scalar")}})
            seen[name] = _seen(reload())
        os.environ["FATSIMD_TUNE"] = "off"
        seen["off"] = _seen(reload())
        del os.environ["FATSIMD_TUNE"]
        for name in ("back_to_first", "back_to_untuned"):
            tuner.rollback()
            seen[name] = _seen(reload())
    return {
        "seen": seen,
        "touched": any(stamp(path) != was for path, was in model._engine.identity.stamps.items()),
    }


def main(task: str, arguments: str) -> int:
    reload = functools.partial(load, *json.loads(arguments))
    try:
        model = reload()
    except (Error, OSError, MemoryError) as error:
        print(error, file=sys.stderr)
        return CANNOT_JUDGE
    print(json.dumps({"observe": observe, "switches": switches, "tunings": tunings}[task](model, reload)))
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
