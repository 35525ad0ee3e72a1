import threading

import numpy as np
import pytest

import fatsimd
from fatsimd._native import handles
from fatsimd.core.planner import Operation, constant, external, make_plan, scratch


def add(out, a, b):
    return Operation("add", out, (a, b), {"width": out.width})


def test_a_scratch_buffer_is_reused_but_not_while_it_is_live():
    x, out, kept, one = external(4), external(4), scratch(4), constant(np.ones(4, np.float32))
    chain = [scratch(4) for _ in range(10)]
    operations = [add(kept, x, x), *(add(b, a, one) for a, b in zip([x, *chain], chain, strict=False))]
    program = make_plan([*operations, add(out, chain[-1], kept)], 2)
    values, result = np.arange(8, dtype=np.float32), np.zeros(8, np.float32)
    program.start(1, {x: values, out: result}).execute(2)
    assert result.tolist() == (3 * values + 10).tolist()
    assert len({program.buffers[value.storage] for value in [kept, *chain]}) == 3


def test_a_short_buffer_is_refused():
    x, out = external(4), external(4)
    program, nearly = make_plan([add(out, x, x)], 2), np.zeros(7, np.float32)
    with pytest.raises(fatsimd.Error):
        program.start(1, {x: np.ones(8, np.float32), out: nearly}).execute(2)
    assert not nearly.any()


def test_the_gil_is_released(monkeypatch):
    """Python sees a plan's first result and cancels it, all within one call of the library."""
    monkeypatch.setattr(handles, "_SECONDS_PER_CALL", 0)
    x, y, matrix = external(512), external(512), fatsimd.quantize(np.ones((512, 512)), "q8_0")._packed
    product = Operation("matmul", y, (x,), {"matrix": matrix, "tile_isa": "scalar"})
    result = np.zeros((256, 512), np.float32)
    run = make_plan([product] * 1000, 256).start(1, {x: np.ones_like(result), y: result})

    def cancel_once_started():
        while not result[0, 0]:
            pass
        run.cancel()

    threading.Thread(target=cancel_once_started, daemon=True).start()
    with pytest.raises(fatsimd.Error, match="cancel"):
        run.execute(256)
