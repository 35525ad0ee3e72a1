"""What the tuner times: a model's own operations on its own weights, with made-up activations."""

import functools
import random
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from fatsimd import _native
from fatsimd.core import synthetic
from fatsimd.core.planner import WORD, Choices, Operation, Value, external, make_plan
from fatsimd.llm.graph.causal import CausalNetwork, CausalWorkspace
from fatsimd.llm.tuning.demand import Demand
from fatsimd.tuning.ab_timer import Trial
from fatsimd.tuning.search import Workload
from fatsimd.tuning.settings import Setting, Settings, Shape, choices_of

_PREVIEW_ROWS = 48
_DEEPEST = 4096  # positions; more would take memory and tell nothing new
_NEGLIGIBLE = 0.01  # of the measured time
_LEAST_PRODUCTS = 1 << 28  # multiply-adds in a site's trial for prompts: some milliseconds


def workload(network: CausalNetwork, shape: Shape, seen: Demand | None = None) -> Workload:
    """Unless other work was `seen`, a prompt is one whole batch, and generation is a token after it."""
    info, batch = _native.info(), network.batch
    rows = min(seen.rows, batch) if seen else 1 if shape == "vector" else batch
    depth = batch
    if seen:  # whose depth is that of a prompt's middle row
        depth = min(max(seen.depth + rows // 2 * (shape == "tile"), rows), network.context, _DEEPEST)
    cache, where = _filled_cache(network, depth, rows if shape == "few" else 1), _where(shape, depth, rows)
    whole = functools.partial(_whole, network, shape, cache, depth)
    preview_rows = min(rows, _PREVIEW_ROWS)
    preview = whole(preview_rows, {})
    largest_cache = info["cpu"]["caches"]["l3"]["value"] or 32 << 20

    def site_trial(operations: list[Operation], setting: Setting) -> Trial:
        choices = _choices(shape, {operations[0].site: setting})
        if shape == "tile":  # bound by arithmetic, so a few layers stand for all
            enough = -(-_LEAST_PRODUCTS // (rows * _products(operations[0], depth)))
            return _alone(network, operations[:enough], choices, cache, where)
        trial = _alone(network, operations, choices, cache, where)
        if sum(op.share * op.fields["matrix"].nbytes for op in operations if op.share) > 4 * largest_cache:
            return trial
        # Even all layers of a small site fit in the cache, from which a real token would push them.
        return Trial(trial.run, trial.result, preview.run)

    sites: defaultdict[str, list[Operation]] = defaultdict(list)
    for operation in network.graph.operations:
        # In a prompt, the head and most of the last layer do only one row.
        if operation.name in ("matmul", "experts", "attention") and (
            shape != "tile" or operation.rows is None
        ):
            sites[operation.site].append(operation)
    ordered = sorted(sites, key=lambda site: -sum(_products(op, depth) for op in sites[site]))
    threads = network.threads or info["threads"]
    # A profile of the same model in another format says nothing about these sites.
    costs = seen.shares if seen and seen.shares.keys() >= sites.keys() else {}
    if costs:
        ordered = [site for site in costs if site in sites and costs[site] >= _NEGLIGIBLE]
    return Workload(
        shape,
        threads,
        {site: functools.partial(site_trial, sites[site]) for site in ordered},
        functools.partial(whole, rows),
        preview,
        preview_rows / rows,
        rows,
        costs,
        seen.threads_by_cost(network, threads) if seen else {},
    )


def _products(operation: Operation, depth: int) -> int:
    """Multiply-adds for one row."""
    if matrix := operation.fields.get("matrix"):
        return int(operation.share * matrix.rows * matrix.columns)
    return operation.inputs[0].width * depth


def _picks(operation: Operation, rows: int) -> "array[int]":
    draw, experts, chosen = random.Random(0).sample, operation.fields["experts"], operation.fields["chosen"]
    return array("i", [expert for _ in range(rows) for expert in sorted(draw(range(experts), chosen))])


def _whole(
    network: CausalNetwork, shape: Shape, cache: _native.Cache, depth: int, rows: int, settings: Settings
) -> Trial:
    """Both sides of a duel use the same cache. Each writes its rows' positions before it reads them."""
    workspace = CausalWorkspace(network, network.plan(rows, _choices(shape, settings)), cache)
    wanted = range(rows) if shape == "few" else [rows - 1]
    logits = array("f", bytes(WORD * len(wanted) * network.vocabulary))
    workspace.write_logits_to(logits)
    ids = random.Random(0).choices(range(network.vocabulary), k=rows)
    workspace.set_batch(ids, *_where(shape, depth, rows), wanted)
    return Trial(functools.partial(workspace.run.execute, rows), logits)


def _choices(shape: Shape, settings: Settings) -> Choices:
    return choices_of({shape: settings}, shape)


def _where(shape: Shape, depth: int, rows: int) -> tuple[Sequence[int], Sequence[int]]:
    """Positions and sequences. A few rows are a token each of as many answers."""
    return ([depth - 1] * rows, range(rows)) if shape == "few" else (range(depth - rows, depth), [0] * rows)


def _filled_cache(network: CausalNetwork, depth: int, sequences: int) -> _native.Cache:
    """The sequences share all but their last page, so many take no more memory than one."""
    cache = network.cache(sequences)
    cache.resize(0, depth)
    stores = [operation for operation in network.graph.operations if operation.name == "store"]
    _alone(network, stores, {}, cache, _where("tile", depth, depth)).run()
    for sequence in range(1, sequences):
        cache.fork(0, sequence)
        cache.resize(sequence, depth - 1)
        cache.resize(sequence, depth)
    return cache


def _alone(
    network: CausalNetwork,
    operations: Sequence[Operation],
    choices: Choices,
    cache: _native.Cache,
    where: tuple[Sequence[int], Sequence[int]],
) -> Trial:
    """The operations cut out of their graph, with a row for each position and sequence of `where`."""
    positions, sequences, rows = external(1), external(1), len(where[0])
    bindings: dict[Value, Any] = {}
    result = memoryview(bytearray(sum(WORD * rows * op.out.width for op in operations if op.out)))
    unused, detached = result, []
    noise: Callable[[int], array[float]] = functools.cache(synthetic.noise)
    for operation in operations:
        inputs = [external(value.width) for value in operation.inputs]
        if not operation.share:
            inputs[1:3] = positions, sequences
        bindings |= {value: noise(rows * value.width) for value in inputs}
        if operation.name == "experts":
            bindings[inputs[1]] = _picks(operation, rows)
        if out := operation.out and external(operation.out.width):
            bindings[out], unused = unused[: WORD * rows * out.width], unused[WORD * rows * out.width :]
        detached.append(Operation(operation.name, out, tuple(inputs), operation.fields))
    if positions in bindings:
        bindings |= {positions: array("i", where[0]), sequences: array("i", where[1])}
    run = make_plan(detached, rows, choices).start(network.threads, bindings)
    run.bind_cache(cache)
    return Trial(functools.partial(run.execute, rows), result)
