"""A model by reference: what another process or machine needs to load the very same one."""

import threading
import weakref
from typing import NamedTuple

from fatsimd._errors import FileError
from fatsimd.llm.load import load
from fatsimd.llm.model import Model


class Reference(NamedTuple):
    """Pickles hold it, so it only ever gains fields with defaults."""

    location: str
    digest: str
    quant: str | None
    threads: int | None
    context: int
    kv_cache: str


# So that a worker loads a model once, however many tasks name it. The latest outlives its tasks.
_LOADED: weakref.WeakValueDictionary[Reference, Model] = weakref.WeakValueDictionary()
_LATEST: list[Model] = []
_LOADING = threading.Lock()


def reference_of(model: Model) -> Reference:
    facts = model._identity.facts | model._identity.digest
    if not facts["digest"]:
        raise FileError(f"{facts['name']}: cannot be passed by reference: {facts['digest_reason']}")
    settings = facts["quant"], model._network.threads or None, model.context, facts["kv_cache"]
    reference = Reference(model._checkpoint.reference, facts["digest"], *settings)
    _LOADED.setdefault(reference, model)
    return reference


def load_reference(reference: Reference) -> Model:
    with _LOADING:
        if (model := _LOADED.get(reference)) is None:
            _LATEST.clear()
            location, digest, quant, threads, context, kv_cache = reference
            model = load(location, quant, threads, context, kv_cache=kv_cache)
            if model._identity.digest["digest"] != digest:
                raise FileError(
                    f"{location}: is not the model that was referred to, whose digest is {digest}; "
                    "put the same files at this place on every machine"
                )
            _LOADED[reference] = model
            _LATEST.append(model)
        return model
