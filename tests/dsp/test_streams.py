"""Streams, and the faults that users of other audio software have met."""

import concurrent.futures
import pickle
import platform
import sys
import threading
import tracemalloc

import numpy as np
import pytest

import children
import fatsimd
import needs
from dsp.programs import awkward_audio, run, showcase
from fatsimd import _native, dsp
from fatsimd.core import machine

AUDIO = awkward_audio(1, 2000, 2)
ONES = np.ones(100, np.float32)


def comb(samples):
    def effect(x):
        y = dsp.feedback(x.lanes)
        return y.define(x + 0.6 * dsp.delay(y, samples))

    return effect


LOOPS = [comb(1), comb(3), comb(20), lambda x: dsp.sosfilt([[1, 0, 0, 1, -1.8, 0.82]] * 3, x)]


@pytest.fixture(scope="module")
def program():
    return dsp.compile(showcase, channels=2)


@pytest.fixture
def gain():
    return dsp.compile(lambda x: x * dsp.param("gain", 0, -1, 1, smooth=0.01), 1000)


@pytest.mark.parametrize("effect", LOOPS)
def test_a_tail_ends_in_zeros_and_not_in_subnormals(effect):
    y = dsp.compile(effect).render(ONES, tail=6000)
    assert abs(y[y != 0]).min() > np.finfo(np.float32).tiny and y[150] and not y[-3000:].any()


def test_subnormal_input_is_silence():
    assert not dsp.compile(lambda x: x * 1e30).render(ONES * 1e-40).any()


@pytest.mark.parametrize("effect", [*LOOPS, lambda x: dsp.convolve(x, np.ones(300))])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_one_nan_is_reported_and_the_program_recovers(effect, bad):
    program, x = dsp.compile(effect), AUDIO[:, 0].copy()
    clean, stream = program.render(x), program.stream()
    x[100] = bad
    with pytest.warns(RuntimeWarning, match="1 input and") as caught:
        y = np.concatenate([stream.process(x[:1000]), stream.process(x[1000:])])
    assert len(caught) == 1 and stream.faults == (1, (~np.isfinite(y)).sum())
    assert stream.receipt["faults"]["inputs"] == 1 and np.isfinite(y[512:]).all()
    np.testing.assert_allclose(y[1500:], clean[1500:], atol=1e-4 * abs(clean).max())
    stream.reset()
    assert stream.faults == (0, 0)


def test_reset_gives_a_new_stream(program):
    stream = program.stream()
    first = run(stream, AUDIO[:1999])
    stream.reset()
    assert run(stream, AUDIO[:1999]) == first != run(stream, AUDIO[:1999])


def test_a_square_array_is_frames_by_channels():
    assert dsp.compile(lambda x: dsp.delay(x, 1)).render([[1.0, 2], [3, 4]]).tolist() == [[0, 0], [1, 2]]


def test_shapes_and_types():
    same = dsp.compile(lambda x: x)
    assert same.render(np.array([-32768, 16384], ">i2")).tolist() == [-1, 0.5]
    assert same.render(np.array([1 << 30], np.int32)).tolist() == [0.5]
    assert (same.render(np.asfortranarray(AUDIO[10:], np.float64)[::-1]) == AUDIO[:9:-1]).all()
    assert (same.render(np.frombuffer(b" " + ONES.tobytes(), np.float32, offset=1)) == 1).all()
    assert (same.render(np.frombuffer(ONES.tobytes(), np.float32)) == 1).all()
    assert [same.render(np.zeros(shape)).shape for shape in (0, (0, 3), (5, 1))] == [(0,), (0, 3), (5, 1)]
    assert dsp.compile(lambda x: [x, x]).render(ONES).shape == (100, 2)
    assert dsp.compile(lambda: 0.5).render(2, tail=1).tolist() == [0.5] * 3
    long = np.arange(70_000, dtype=np.float32)
    assert (same.render(long) == long).all()


def test_a_parameter_moves_in_a_straight_line(gain):
    stream = gain.stream()
    assert not stream.process(ONES).any()
    stream.set(gain=1)
    np.testing.assert_allclose(stream.process(ONES[:5]), [0.1, 0.2, 0.3, 0.4, 0.5], 1e-6)
    stream.set(gain=1)  # as a host that sends every value with every block
    np.testing.assert_allclose(stream.process(ONES[:1]), [0.6], 1e-6)
    stream.set(gain=-0.4)
    np.testing.assert_allclose(stream.process(ONES), np.maximum(0.5 - np.arange(100) / 10, -0.4), atol=1e-6)
    assert (gain.render(ONES, params={"gain": 0.5}) == 0.5).all()


def test_each_voice_has_its_own_parameter():
    stream = dsp.compile(lambda: dsp.param("a", 1) * dsp.param("gates", [0] * 35, smooth=0)).stream()
    stream.process(3)
    stream.set(gates=range(35), a=1)
    assert stream.process(1).tolist() == [list(range(35))]


@pytest.mark.parametrize("off", [[], ["specialize"]])
def test_a_fixed_parameter(off):
    program = dsp.compile(lambda x: x * dsp.param("gain", 0), fixed={"gain": 3}, off=off)
    assert (program.render(ONES) == 3).all()
    with pytest.raises(fatsimd.Error, match="gain was fixed"):
        program.stream().set(gain=1)


def test_a_block_in_place_allocates_no_array(program):
    expected, block, stream = program.stream().process(AUDIO), AUDIO.copy(), program.stream()
    tracemalloc.start()
    result = stream.process(block, out=block)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result is block and (block == expected).all() and peak < block.nbytes / 8


SPY = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>
#include <xmmintrin.h>
static _Thread_local int watching, seen;
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t);
void *malloc(size_t n) { seen += watching; return __libc_malloc(n); }
void *calloc(size_t n, size_t m) { seen += watching; return __libc_calloc(n, m); }
int pthread_mutex_lock(void *mutex) {
    static int (*real)(void *);
    seen += watching;
    return (real ? real : (real = dlsym(RTLD_NEXT, "pthread_mutex_lock")))(mutex);
}
/* Calls with flushing on and rounding down. Counts allocations and locks; -1: the mode moved. */
int spy(void (*function)(void *, void *, void *, void *, void *, void *), void *a[6]) {
    const unsigned mode = _mm_getcsr();
    _mm_setcsr(0xbfc0);
    seen = 0, watching = 1;
    function(a[0], a[1], a[2], a[3], a[4], a[5]);
    watching = 0;
    seen = _mm_getcsr() == 0xbfc0 ? seen : -1;
    _mm_setcsr(mode);
    return seen;
}
"""


@pytest.mark.skipif(
    (platform.libc_ver()[0], platform.machine()) != ("glibc", "x86_64"), reason="it wraps glibc"
)
def test_a_block_neither_allocates_nor_locks_nor_depends_on_the_callers_mode(tmp_path):
    (tmp_path / "spy.c").write_text(SPY)
    children.output(needs.program("cc"), "-shared", "-fPIC", "spy.c", "-ldl", "-o", "spy.so", cwd=tmp_path)
    script = """
        import ctypes
        from dsp.programs import awkward_audio, showcase
        from fatsimd import dsp
        from fatsimd._native.library import library
        def spy(function, *arguments):
            return ctypes.CDLL(None).spy(function, (ctypes.c_void_p * 6)(*arguments))
        program, x = dsp.compile(showcase, channels=2), awkward_audio(1, 2000, 2)
        watched, plain, y = program.stream(), program.stream(), x.copy()
        for stream in watched, plain:
            stream.process(x)
            stream.set(mix=1)
            stream.process(x[:1])
        process = library().fatsimd_stream_process
        seen = spy(process, watched._native.pointer, x.ctypes.data, y.ctypes.data, len(x))
        planted = spy(library().fatsimd_plan_create, 1, ctypes.addressof(made := ctypes.c_void_p()))
        print([seen, int(planted > 0), int((y == plain.process(x)).all())])
    """
    paths = ":".join([str(needs.ROOT / "tests"), *sys.path])
    assert children.python(script, env={"LD_PRELOAD": str(tmp_path / "spy.so"), "PYTHONPATH": paths}) == [
        0,
        1,
        1,
    ]


def test_streams_of_one_program_run_side_by_side(program):
    expected = run(program.stream(), AUDIO)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = pool.map(
            lambda threads: run(program.stream(threads=threads), AUDIO, (300,)), [1, 2, 3, 2] * 3
        )
        assert set(results) == {expected}
    assert program.stream().receipt["threads"] == 1 and program.stream(threads=2).receipt["threads"] == 2


def test_a_second_thread_is_turned_away(gain, monkeypatch):
    stream, inside, leave = gain.stream(), threading.Event(), threading.Event()
    monkeypatch.setattr(stream._native, "process", lambda *_: (inside.set(), leave.wait()))
    first = threading.Thread(target=stream.process, args=[ONES])
    first.start()
    inside.wait()
    try:
        with pytest.raises(fatsimd.Error, match="another thread"):
            stream.reset()
    finally:
        leave.set()
        first.join()


def test_a_kernel_is_switched_off_while_a_stream_runs(program):
    stream, expected = program.stream(profile=True), program.stream().process(AUDIO)
    first = stream.process(AUDIO[:1000])
    (widest,) = (line["effective"] for line in stream.receipt["kernels"] if line["op"] == "dsp_convolve")
    if widest.endswith("scalar"):
        pytest.skip("this CPU has only scalar kernels")
    _native.switch(widest, False)
    try:
        assert (np.concatenate([first, stream.process(AUDIO[1000:])]) == expected).all()
    finally:
        _native.switch(widest, True)
    after, before = (line for line in stream.receipt["kernels"] if line["op"] == "dsp_convolve")
    assert (before["effective"], after["requested"], after["reason"]) == (widest, widest, "switched_off")
    assert after["effective"] != widest and after["calls"] and after["nanoseconds"]


def test_a_program_can_be_pickled():
    needs.program("cc")
    program = dsp.compile(dsp.compile(lambda x: abs(x)).graph(), backend="c")
    copy = pickle.loads(pickle.dumps(program))
    assert not copy._executables and copy.render([-2.0]).tolist() == [2]
    released = pickle.dumps(program, protocol=0).replace(b"V_executables\n", b"V_plans\n")  # as in 0.1.0
    assert b"_plans" in released and pickle.loads(released).render([-2.0]).tolist() == [2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.render(np.ones(3, np.uint8)), "uint8"),
        (lambda p: p.render([1, 2]), "int"),
        (lambda p: p.render("in.wav"), "floats"),
        (lambda p: p.render([[1.0], [1.0, 2.0]]), "floats"),
        (lambda p: p.render(np.ones((2, 2, 2))), r"\[frames, channels\]"),
        (lambda p: p.render(np.ones((2, 48_000))), "transpose"),
        (lambda p: p.render(ONES, tail=-1), "tail"),
        (lambda p: p.render(ONES, threads=0), "threads"),
        (lambda p: p.render(ONES, params={"gian": 1}), "has gain"),
        (lambda p: p.render(ONES, params=[("gain", 1)]), "dictionary"),
        (lambda p: p.render(ONES, params={0: 1}), "has gain"),
        (lambda p: dsp.compile(p.graph(), fixed=["gain"]), "dictionary"),
        (lambda p: dsp.compile(p.graph(), off=None), "no pass None"),
        (lambda p: p.stream().set(gain=2), "from -1 to 1"),
        (lambda p: p.stream().set(gain=np.nan), "finite"),
        (lambda p: p.stream().set(gain=[0, 1]), "a number"),
        (lambda p: p.stream().set(gain="1"), "a number"),
        (lambda p: p.stream(0), "needs an input"),
        (lambda p: p.stream(2).process(ONES), r"takes \[frames, 2\]"),
        (lambda p: p.stream().process(ONES, out=np.ones(100)), "float32"),
        (lambda p: p.stream().process(ONES[1:], out=ONES[:-1]), "overlaps"),
        (lambda p: dsp.compile(p.graph(), 44_100), "1000 Hz"),
        (lambda p: dsp.compile(p.graph()).stream(2), "takes 1 channel"),
        (lambda _: dsp.compile(lambda: 1).render(ONES), "number of frames"),
        (lambda _: dsp.compile(lambda: 1, channels=2), "generator"),
        (lambda _: dsp.compile(lambda x, y: x), "one signal"),
        (lambda _: dsp.compile("effect.py"), "not a function"),
        (lambda _: dsp.compile(lambda x: x, 0), "sample_rate"),
        (lambda _: dsp.compile(lambda x: x, backend="llvm"), "vm, c"),
        (lambda _: dsp.compile(lambda x: x, numerics="loose"), '"fast"'),
        (lambda _: dsp.compile(lambda x: x, off="split"), "fold"),
        (lambda _: dsp.compile(lambda x: x, fixed={"a": 1}), "has none"),
        (lambda _: dsp.compile(lambda x: dsp.delay(x, 1 << 23), channels=128), "4 GiB"),
    ],
)
def test_bad_arguments(gain, call, message):
    with pytest.raises(fatsimd.Error, match=message):
        call(gain)


def test_what_does_not_fit_the_memory_is_refused(monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 100 << 20)
    with pytest.raises(MemoryError, match="the stream needs"):
        dsp.compile(lambda x: dsp.delay(x, 1 << 23)).stream(16)
    with pytest.raises(fatsimd.Error, match="the output needs"):
        dsp.compile(lambda: 1).render(1 << 39)
