"""Each pass does its job: the executable differs as it should from the one without it. That the bits stay
the same is in test_backends.py."""

import re
from collections import Counter
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

import needs
from dsp.programs import showcase
from fatsimd import dsp
from fatsimd.core import events
from fatsimd.dsp import ir, passes
from fatsimd.dsp.backends import steps
from fatsimd.dsp.driver import executables
from fatsimd.dsp.ir import verifier
from fatsimd.dsp.language import signals
from fatsimd.dsp.passes.options import Options

BANDS = np.linspace(0.1, 0.9, 64)
SECTIONS = [[0.2, 0.4, 0.2, 1, -0.4, 0.2]] * 4


def built(function, *off, **options):
    return executables.build(
        signals.trace(function, 48_000, 1)[0], Options(frozenset(off), isa="avx2", **options)
    )


def work(executable):
    """The steps that run at every frame, but for input and output, as "op lanes"."""
    found = []
    for step in (
        step for task in executable.image.steps[1:] for step in task if step.kernel not in ("take", "give")
    ):
        name = steps.MAPS[step.words[0]] if step.kernel == "map" else step.kernel
        found.append(name + (f" {step.width}" if step.width > 1 else ""))
    return Counter(found)


def by_hand(x):
    y = dsp.feedback()
    return y.define(x + 0.5 * dsp.delay(y))


@pytest.mark.parametrize(
    ("name", "function", "without", "with_it"),
    [
        ("specialize", lambda x: x * dsp.param("a", 1, 1, 1), ["mul"], []),
        ("tables", lambda x: dsp.switch(x, 3, 1, 2), ["le", "le", "select", "select"], ["lookup"]),
        ("compose", lambda x: dsp.delay(dsp.delay(x, 3), 4), ["write", "write"], ["write"]),
        ("compose", lambda x: dsp.stack([x, -x])[0], ["neg", "weave 2", "unweave 2"], []),
        ("fold", lambda x: x / dsp.exp(0), ["div"], []),
        ("fold", lambda x: dsp.select(dsp.table([0, 1], 1.5), x, -x), ["neg", "select"], []),
        ("common", lambda x: abs(x) / abs(x), ["abs", "abs", "div"], ["abs", "div"]),
        ("dead", lambda x: [dsp.sqrt(x), x][1], ["sqrt"], []),
        ("patterns", by_hand, ["interpret"], ["onepole"]),
        ("identities", lambda x: abs(abs(-(x * 1 - 0))), ["mul", "sub", "neg", "abs", "abs"], ["abs"]),
        (
            "identities",
            lambda x: dsp.maximum(x, x) + (-x * -1) * -1,
            ["max", "neg", "mul", "muladd"],
            ["sub"],
        ),
        ("identities", lambda x: x * 0 + 0, ["muladd"], ["muladd"]),
        ("strength", lambda x: x / 4 / 3, ["div", "div"], ["mul", "div"]),
        ("strength", lambda x: abs(dsp.signal(x, 8)), ["spread 8", "abs 8"], ["abs", "spread 8"]),
        ("cascade", lambda x: dsp.sosfilt(SECTIONS, x), ["biquad"] * 4, ["cascade"]),
        (
            "pack",
            lambda x: [dsp.onepole(x, pole) for pole in (0.1, 0.2)],
            ["onepole", "onepole", "weave 2"],
            ["spread 2", "onepole 2"],
        ),
        ("contract", lambda x: dsp.clip(x * x + 1, 0, 2), ["mul", "add", "max", "min"], ["muladd", "clamp"]),
        ("hoist", lambda x: x / dsp.sqrt(dsp.param("a", 2)), ["sqrt", "div"], ["div"]),
        ("copies", lambda x: dsp.delay(x, 9), ["write", "copy"], ["write"]),
    ],
)
def test_the_steps_with_and_without_a_pass(name, function, without, with_it):
    assert work(built(function, name)) == Counter(without)
    assert work(built(function)) == Counter(with_it)


def test_fast_math_only_on_request():
    def effect(x):
        return (x / 3 * dsp.param("a", 2) + x * 0) / dsp.param("b", 7)

    assert work(built(effect))["div"] == 2 and work(built(effect, fast=True)) == {"mul": 1}
    stream = dsp.compile(effect, numerics="fast").stream()
    np.testing.assert_allclose(stream.process([1.0, -5]), [2 / 21, -10 / 21], 1e-6)
    assert stream.receipt["numerics_mode"] == "fast"


@pytest.mark.parametrize("backend", ["vm", "c"])
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("unswitch", lambda x: dsp.switch(dsp.param("on", 0, smooth=0), 0, dsp.tanh(x), dsp.sin(x))),
        ("silence", lambda x: dsp.select(x > 0, dsp.tanh(x), 0)),
    ],
)
def test_a_side_that_is_not_chosen_does_not_run(name, function, backend):
    needs.program("cc")
    stream = dsp.compile(function, backend=backend).stream()

    def idle_steps(x):
        y = stream.process(np.full(300, x))
        return y[-1], sum(not step["calls"] for step in stream.receipt["steps"])

    silent, idle = idle_steps(0.0)
    stream.set(**dict.fromkeys(stream.parameters, 1))
    loud, still_idle = idle_steps(0.5)
    assert (silent, loud) == (0, pytest.approx(np.tanh(0.5))) and idle > still_idle
    assert bool(still_idle) == (name == "unswitch") and "guard" not in work(built(function, name))


def test_control_steps_rest_while_parameters_do():
    stream = dsp.compile(lambda x: x * dsp.sqrt(dsp.param("a", 2, smooth=0.01))).stream()
    stream.process(np.ones(25_600))
    stream.set(a=3)
    stream.process(np.ones(25_600))
    assert [step["calls"] for step in stream.receipt["steps"]] == [1 + 2 + 1, 200, 200, 200]


def voices(x):
    y = dsp.onepole(x, BANDS)
    return dsp.sum(dsp.tanh(y) * dsp.sin(y))


def test_groups_of_voices_and_heavy_branches_are_tasks():
    def widest_stage(executable):
        return max(Counter(task.stage for task in executable.schedule.tasks).values())

    def branches(x):
        return dsp.convolve(x, np.ones(2000)) * dsp.convolve(-x, np.ones(1999))

    assert widest_stage(built(voices, "threads")) == 2 and not built(voices, "threads").schedule.shared
    assert widest_stage(built(voices, "threads", "interchange")) == 1
    assert widest_stage(built(branches)) == 2 and built(branches).schedule.shared
    assert widest_stage(built(branches, "threads")) == 1


def test_tiles_fit_the_cache():
    def largest(*off, **options):
        return max(built(voices, *off, **options).image.tile_bytes)

    assert largest(cache_bytes=32 << 10) < 32 << 10 < largest(cache_bytes=128 << 10) <= largest("tile")
    assert largest("tile") < largest("tile", "in_place") < largest("tile", "lifetimes")


def test_a_short_loop_does_not_shorten_the_tiles_of_the_rest():
    def effect(x):
        y = dsp.feedback()
        return dsp.tanh(y.define(x + dsp.delay(y, 20) / 2 + dsp.delay(y, 500) / 4))

    assert [task.tile for task in built(effect).schedule.tasks[1:]] == [256, 20, 256]


def test_compiled_loops_are_fused_and_unrolled():
    fused, apart = (built(voices, *off, compiled=True) for off in ([], ["fusion"]))
    assert work(fused)["compiled 32"] == 2 and work(apart)["compiled 32"] > 40
    for executable, vectors in ((fused, {4}), (built(voices, "unroll", compiled=True), {1})):
        assert {
            loop.vectors for task in executable.schedule.tasks for loop in task.loops if loop.kind == "framed"
        } == vectors


def test_a_deep_program_needs_no_deep_recursion():
    def effect(x):
        for _ in range(1100):
            x = x + 1
        return x

    assert dsp.compile(effect).render([0.0]).tolist() == [1100]


def test_explain_the_picture_and_the_events():
    seen = []
    with events.subscribe(seen.append):
        program = dsp.compile(showcase, channels=2)
    text = program.explain()
    assert all(re.search(rf"^  \w+ +{name} +\w", text, re.MULTILINE) for name in dsp.PASSES)
    for words in ("sosfilt", "Working set", "across 3 sections", "scalar: each sample needs the one before"):
        assert words in text
    assert {event.kind for event in seen} == {"vectorized", "not_vectorized"}
    assert 0.9 < program.vector_share() < 1 and dsp.compile(by_hand).vector_share() == 0
    picture = ElementTree.fromstring(program.picture())
    assert any("ladder" in (element.text or "") for element in picture)
    assert any(element.get("stroke-dasharray") for element in picture)


def test_the_verifier_names_a_pass_that_breaks_the_graph(monkeypatch):
    def broken(graph, _):
        return replace(graph, nodes=(*graph.nodes, ir.Node("neg", (0,), 5))), ""

    monkeypatch.setattr(passes._CLEANUP[0], "run", broken)
    with pytest.raises(dsp.ProgramError, match=r"the pass fold has a bug.*5 lane"):
        dsp.compile(lambda x: x)


X = ir.Node("input", (), 1, 0)


@pytest.mark.parametrize(
    ("nodes", "changes", "message"),
    [
        ([X, ir.Node("muladd", (0, 0, 0), 1)], {}, "no such op"),
        ([X, ir.Node("add", (0,), 1)], {}, "1 argument"),
        ([X, ir.Node("neg", (0,), 0)], {}, "0 lanes"),
        ([X, ir.Node("neg", (1,), 1)], {}, "not an earlier node"),
        ([X, ir.Node("delay", (0,), 1, 0)], {}, "setting"),
        ([X, ir.Node("lanes", (0,), 1, (1,))], {}, "setting"),
        ([X, ir.Node("noise", (0,), 1)], {}, "setting"),
        ([X, ir.Node("tap", (1, 0), 1, (0, 5))], {}, "without a delay"),
        ([X], {"outputs": (1,)}, "an output"),
        ([X], {"channels": 2}, "channels"),
        ([X], {"latency": -1}, "latency"),
        ([X], {"sample_rate": 0}, "sample rate"),
        ([X], {"parameters": {"a": ir.Parameter((2,), 0, 1, 0)}}, "parameter"),
        ([ir.Node("param", (), 2, ("a", 0))], {"parameters": {"a": ir.Parameter((0,), 0, 1, 0)}}, "lanes"),
    ],
)
def test_the_verifier_refuses(nodes, changes, message):
    with pytest.raises(dsp.ProgramError, match=message):
        verifier.check(replace(ir.Graph(tuple(nodes), (0,), 1, 48_000, {}), **changes))
