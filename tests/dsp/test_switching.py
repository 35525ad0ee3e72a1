"""A stream may change its plan at any block. The oracle is a stream that never heard of a profile."""

import random
import warnings
from dataclasses import replace

import numpy as np
import pytest

import needs
from dsp.programs import awkward_audio, random_program, showcase
from fatsimd import _native, dsp
from fatsimd.devtools.bench.sections.audio.cases import EXAMPLES
from fatsimd.dsp.driver import executables
from fatsimd.dsp.language import signals
from fatsimd.dsp.passes.options import Hints, Options
from fatsimd.dsp.profiling import counters
from fatsimd.dsp.profiling.guided_stream import GuidedStream


def family(graph, seed, compiled=False):
    """A plain plan, the general one, and two that follow made-up profiles."""
    rng, options = random.Random(seed), Options(compiled=compiled, isa=_native.isa())
    general = executables.build(graph, replace(options, hints=Hints(probes=True)))
    nodes = general.schedule.graph.nodes
    sides = {(node.attr, side): 0 for node in nodes if node.op == "probe" for side in (True, False)}
    cycles = {node.where.rpartition("/")[2]: rng.choice([1, 300]) for node in nodes}
    resting = {name: each.default for name, each in graph.parameters.items()}
    some = dict(rng.sample(list(resting.items()), len(resting) // 2))
    all_hints = Hints(resting, sides, rng.choice([8, 64])), Hints(some, {}, None, cycles, probes=True)
    others = [executables.build(graph, replace(options, hints=hints)) for hints in all_hints]
    return [executables.build(graph, options), general, *others]


def differs(plain, *guided, seed=0, frames=3000):
    """Plans change at random, while parameters leave their defaults and come back."""
    rng, graph = random.Random(seed), plain.graph
    oracle = dsp.Stream(plain, 1, False)
    stream = GuidedStream(guided[:1], rng.choice([1, 2]), counters.SAMPLED, "test", False)
    switch, audio = stream._switch, awkward_audio(seed, frames, graph.channels or 1)
    instances, start, used = [switch.general, *map(switch.instantiate, guided[1:])], 0, set()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        while len(block := audio[start : start + rng.choice([1, 7, 64, 100, 256, 300, frames // 8])]):
            if start > frames // 2 and graph.parameters and rng.random() < 0.4:
                name, each = rng.choice(list(graph.parameters.items()))
                value = rng.choice([each.default, each.default, each.low, each.high])
                oracle.set(**{name: value})
                stream.set(**{name: value})
            switch.preferred, switch.process = rng.choice(instances), switch._choose_and_process
            start, block = start + len(block), block if graph.channels else len(block)
            if stream.process(block).tobytes() != oracle.process(block).tobytes():
                return True
            used.add(switch.current)
    assert len(used) > 1
    return stream.faults != oracle.faults


def differing(seeds, compiled=False):
    graphs = [
        signals.trace(function, 48_000, channels)[0] for function, channels in map(random_program, seeds)
    ]
    linked = executables.link(
        [plan for seed, graph in enumerate(graphs) for plan in family(graph, seed, compiled)]
    )
    return [seed for n, seed in enumerate(seeds) if differs(*linked[4 * n : 4 * n + 4], seed=seed)]


def test_random_programs():
    assert not differing(range(30))


@pytest.mark.slow
def test_more_random_programs():
    assert not differing(range(30, 70))


@pytest.mark.slow
def test_random_programs_in_fused_c(monkeypatch):
    monkeypatch.setenv("CC", f"{needs.program('cc')} -O0")  # which compiles much sooner
    assert not differing(range(200, 208), compiled=True)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples(name):
    graph = signals.trace(EXAMPLES[name].effect, 48_000, EXAMPLES[name].channels)[0]
    assert not differs(*family(graph, 1), seed=1, frames=20_000)


def unheard(x):
    """At its defaults the states on the sides are not heard, and two of its loops are frozen."""
    on, held, ring = dsp.param("on", 0, 0, 1, smooth=0), dsp.feedback(), dsp.feedback()
    echo, free = dsp.feedback(), dsp.param("free", 0, 0, 1, smooth=0)
    held.define(dsp.select(free > 0, x, dsp.delay(held)))
    ring.define(dsp.select(free > 0, x, dsp.delay(dsp.delay(ring) * (1 - free))))
    echo.define(dsp.tanh(x + 0.9 * dsp.delay(echo)))
    side = dsp.lowpass(x, 50) + dsp.delay(x, 1400) + dsp.saw(3) + echo + dsp.convolve(x, np.ones(300) / 99)
    return dsp.select(on > 0, side, x) + held + ring


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_states_go_on_where_nothing_hears_them(compiled):
    if compiled:
        needs.program("cc")
    linked = executables.link(family(signals.trace(unheard, 48_000, 1)[0], 0, compiled))
    assert not any(differs(*linked, seed=seed, frames=9000) for seed in range(1, 12))


def test_any_state_that_is_not_carried_over_shows():
    plain, *guided = family(signals.trace(showcase, 48_000, 2)[0], 0)
    assert not differs(plain, *guided, seed=4)
    count = len(guided[0].image.states)
    assert count > 20
    for row in range(count):
        images = [replace(plan.image, states=np.delete(plan.image.states, row, 0)) for plan in guided]
        faulty = [replace(plan, image=image) for plan, image in zip(guided, images, strict=True)]
        assert any(differs(plain, *faulty, seed=seed) for seed in (4, 8, 12)), row


def test_a_stream_cannot_go_back_or_to_another_program():
    general = family(signals.trace(unheard, 48_000, 1)[0], 0)[1]
    ahead, behind = (GuidedStream([general], 1, 0, "", False) for _ in range(2))
    ahead.process(np.ones(9))
    first, second, states = ahead._switch.current.native, behind._switch.current.native, general.image.states
    with pytest.raises(ValueError, match="later one of the same program"):
        first.adopt(states, second, states)
    with pytest.raises(ValueError, match="later one of the same program"):
        second.adopt(states, first, states[::-1].copy())
