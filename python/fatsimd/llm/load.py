"""From a model's name to a model that runs. Everything is checked before any weight is read."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator

from fatsimd._errors import ArgumentError
from fatsimd.core.checks import thread_count, whole
from fatsimd.core.machine import require_memory
from fatsimd.llm.architectures import architecture_of
from fatsimd.llm.files.checkpoint import open_checkpoint
from fatsimd.llm.files.read_ahead import reading_ahead
from fatsimd.llm.graph.builder import Graph
from fatsimd.llm.graph.network import Network
from fatsimd.llm.model import BATCH, Model
from fatsimd.llm.weights.disk_cache import find_packed, keep_packed
from fatsimd.llm.weights.identity import identify
from fatsimd.llm.weights.recipes import find_recipe
from fatsimd.llm.weights.tensors import Weights
from fatsimd.tuning import first_use
from fatsimd.tuning.store import look_up

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_QUANT = "q8_0"


def load(
    model: str | os.PathLike[str] | None = None,
    quant: str | None = None,
    threads: int | None = None,
    context: int | None = None,
    *,
    kv_cache: str = "f16",
    cache_packed: bool = False,
) -> Model:
    """Loads a GGUF file, a Hugging Face folder, or a repository by its name.

    Without a model it is SmolLM2-360M-Instruct at q8_0. Otherwise `quant=None` keeps the stored formats.
    `context` is by default what the model was trained for; memory is only taken as it fills.
    `kv_cache` is "f16", or "q8_0" for about half the memory, or "f32" for checking accuracy.
    `cache_packed` keeps the packed weights on disk, so that the next such load only maps them.
    """
    if model is None:
        model, quant = DEFAULT_MODEL, quant or DEFAULT_QUANT
    recipe, thread_limit = None if quant is None else find_recipe(quant), thread_count(threads)
    if context is not None:
        context = whole("context", context, 1)
    if str(kv_cache).lower() not in ("f16", "q8_0", "f32"):
        raise ArgumentError(f'kv_cache is {kv_cache!r}; it must be "f16", "q8_0" or "f32"')

    checkpoint = open_checkpoint(model)
    architecture = architecture_of(checkpoint)
    graph = Graph(kv_cache.lower(), context or architecture.context)
    cached = find_packed(checkpoint, recipe) if cache_packed else None
    packed = cached.matrices if cached else None
    weights = Weights(checkpoint, architecture.stored_name, recipe, architecture.layers, packed)
    network = Network(graph, architecture.forward(graph, weights), graph.context, thread_limit)
    weights.check_all_used()

    notes = widening_notes(weights) + architecture.notes(network.context)
    if network.context > architecture.context:
        notes.append(f"it was trained for {architecture.context} positions, so text beyond them will be poor")
    identity = identify(
        checkpoint, weights, quant=recipe, kv_cache=graph.kv_format, context=network.context, notes=notes
    )
    checked = first_use.check(_work(graph, weights))  # first, since a stored choice may be a wrong kernel
    tuned = look_up(graph.operations, min(BATCH, network.context), thread_limit)
    tuning = tuned.tuning if tuned.receipt["status"] == "hit" else checked.tuning(graph.operations)
    loaded = Model(checkpoint, network, identity, tuning)
    unpacked = weights.unpacked()
    spare = require_memory(checkpoint.name, sum(stack.matrix.nbytes for stack in unpacked))
    for note in notes:
        warnings.warn(f"{checkpoint.name}: {note}", stacklevel=2)
    with reading_ahead([part.tensor for stack in unpacked for part in stack.parts], spare):
        weights.pack(thread_limit)
    packing = keep_packed(cached, weights)
    if reason := packing.get("stored_reason"):
        warnings.warn(f"{checkpoint.name}: the packed weights were not cached ({reason})", stacklevel=2)
    loaded._provenance |= {"first_use": checked.receipt, "tuning": tuned.receipt, "packing_cache": packing}
    return loaded


def _work(graph: Graph, weights: Weights) -> Iterator[str]:
    """All that a model's results pass through: its plan, the choice of a token, and converting weights."""
    yield from (operation.site for operation in graph.operations)
    yield from ("argmax", "softmax", "sample", "logsumexp")
    for part in (part for stack in weights.stacks for part in stack.parts):
        if part.format != part.tensor.format:
            yield from (f"dequantize.{part.tensor.format}", f"quantize.{part.format}")


def widening_notes(weights: Weights) -> list[str]:
    widened = Counter(
        (part.wanted, part.format, stack.matrix.columns)
        for stack in weights.stacks
        for part in stack.parts
        if part.format != part.wanted
    )
    return [
        f"{count} matrices are kept in {format}: rows of {columns} are no multiple of {wanted}'s block"
        for (wanted, format, columns), count in widened.items()
    ]
