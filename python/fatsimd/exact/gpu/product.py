"""Where a product runs, and how its arrays get there and back."""

import dataclasses
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fatsimd import _native, gpu
from fatsimd._errors import ArgumentError, OutOfMemoryError
from fatsimd.core.events import emit
from fatsimd.exact.base.operands import float_type, is_cupy, is_integer, operand, product_shape
from fatsimd.exact.base.receipts import is_recording, record
from fatsimd.exact.gpu import moduli, pipeline, substrates
from fatsimd.exact.gpu.kernels import MOST_TERMS, Mode
from fatsimd.exact.gpu.launcher import Launcher, launcher_on, on_cuda
from fatsimd.gpu.device import Device
from fatsimd.gpu.errors import DeviceError, NoDeviceError

_MOST_LINES = 1 << 30


class _NotCovered(Exception):
    """The GPU code does not cover this product. That is no DeviceError: even a named back end falls back."""


def matmul(
    a: Any, b: Any, backend: str | None, accuracy: str, substrate: str | None, on_cpu: Callable[..., Any]
) -> Any:
    """If an operand is a CuPy array, the result is one too, on the same device."""
    a, b = _checked("a", a), _checked("b", b)
    product_shape(a, b, accuracy)
    owners = {x.device.id for x in (a, b) if is_cupy(x)}
    if len(owners) > 1:
        raise ArgumentError(
            f"a is on cuda:{a.device.id} and b on cuda:{b.device.id}; copy one to the other's device"
        )
    owner = owners.pop() if owners else None

    if backend != "cpu":
        try:
            _check_covered(a, b, substrate)
            device = _device(backend or "cuda", owner)
            if device.api == "cuda":
                return on_device(device, a, b, accuracy, substrate)
            return _to_cupy(on_device(device, _to_numpy(a), _to_numpy(b), accuracy, substrate), owner)
        except _NotCovered as error:
            reason, note = "not_covered", str(error)
        except DeviceError as error:
            if backend:
                raise
            reason, note = error.reason, str(error)
        emit("fallback", f"exact.matmul runs on the CPU: {note}", reason=reason)
        _record(backend="cpu", reason=reason, note=note)
    return _to_cupy(on_cpu(_to_numpy(a), _to_numpy(b)), owner)


def _checked(name: str, x: Any) -> Any:
    if not is_cupy(x):
        return operand(name, x)
    operand(name, np.empty(0, x.dtype))
    return x


def _check_covered(a: Any, b: Any, substrate: str | None) -> None:
    if substrate not in (None, *moduli.PRODUCTS):
        raise _NotCovered(f"only the CPU has the substrate {substrate}")
    if object in (a.dtype, b.dtype):
        raise _NotCovered("an operand holds Python integers")
    if not a.size or not b.size:
        raise _NotCovered("an operand is empty")
    terms = a.shape[-1] * (2 if "c" in (a.dtype.kind, b.dtype.kind) else 1)
    if terms > MOST_TERMS:
        raise _NotCovered(f"its sums have {terms:,} terms, and a device's at most {MOST_TERMS:,}")
    batch, matrix = product_shape(a, b, "exact")
    if math.prod(batch) * max(matrix, default=1) >= _MOST_LINES:
        raise _NotCovered("it has too many rows or columns")


def _device(api: str, owner: int | None) -> Device:
    found = gpu.devices(api)
    if api == "opencl":
        return min(found, key=lambda device: (not device.traits.float64, device.traits.is_cpu))
    with on_cuda(None) as cupy:
        current = cupy.cuda.Device().id
    device = next((each for each in found if each.index == (current if owner is None else owner)), None)
    if device is None and owner is not None:
        raise NoDeviceError(f"the arrays are on cuda:{owner}, which FATSIMD_GPU leaves out")
    return device or found[0]


def on_device(device: Device, a: Any, b: Any, accuracy: str, substrate: str | None) -> Any:
    """The product of checked arrays, each of which is NumPy's or lies on this device."""
    batch, matrix = product_shape(a, b, accuracy)
    dtype, mode = _result_type(a, b, accuracy)
    resident, shape = is_cupy(a) or is_cupy(b), batch + matrix
    with launcher_on(device) as launcher:
        substrate, note = substrates.choose(launcher, substrate)
        launcher.calls.clear()
        outs = [
            sys.modules["cupy"].empty(shape, dtype)
            if resident
            else device.buffer(math.prod(shape) * dtype.itemsize)
            for _ in range(2 if mode == Mode.DOUBLE_DOUBLE else 1)
        ]
        facts = pipeline.multiply(launcher, *_factors(launcher, a, b, batch, dtype), mode, substrate, outs)
        if mode == Mode.INTEGERS and facts["redone"]:
            raise _NotCovered("an element does not fit int64")
        try:
            results = outs if resident else [launcher.queue.download(out, shape, dtype)[()] for out in outs]
        except MemoryError:
            raise OutOfMemoryError(f"not enough memory for a product of the shape {shape}") from None
    _record(
        backend=device.api,
        device=str(device),
        reason="requested",
        note=note,
        batch=math.prod(batch),
        shape=[a.shape[-2] if a.ndim > 1 else 1, a.shape[-1], b.shape[-1] if b.ndim > 1 else 1],
        out_type=dtype.name,
        accuracy=accuracy,
        substrate=substrate,
        calls=dict(launcher.calls),
        **facts,
    )
    return tuple(results) if mode == Mode.DOUBLE_DOUBLE else results[0]


def _result_type(a: Any, b: Any, accuracy: str) -> tuple[np.dtype[Any], Mode]:
    if is_integer(a, b):
        return np.dtype(np.int64), Mode.INTEGERS
    dtype = float_type(a, b)
    if accuracy == "double-double":
        return np.result_type(dtype, np.float64), Mode.DOUBLE_DOUBLE
    return dtype, Mode.SINGLE if dtype.char in "fF" else Mode.FP64 if accuracy == "fp64" else Mode.ROUNDED


def _factors(
    launcher: Launcher, a: Any, b: Any, batch: tuple[int, ...], dtype: np.dtype[Any]
) -> tuple[pipeline.Factor, pipeline.Factor]:
    """If the batch shares b, it becomes more rows of a, so that b's residues are made once."""
    shared = math.prod(b.shape[:-2]) == 1
    left = pipeline.factor(*_to_device(launcher, a), batch, dtype, is_b=False)
    right = pipeline.factor(*_to_device(launcher, b), b.shape[:-2] if shared else batch, dtype, is_b=True)
    return dataclasses.replace(left, starts=left.starts.reshape(len(right.starts), -1)), right


def _to_device(launcher: Launcher, x: Any) -> tuple[Any, Any]:
    """Its memory on the device, and an array with the same layout."""
    if is_cupy(x):
        return x, x
    # A batch axis that is broadcast, with a stride of 0, is copied only once.
    x = x[tuple(slice(None) if stride else slice(1) for stride in x.strides[:-2])]
    x = np.asarray(x, x.dtype.newbyteorder("="), order="F" if x.flags.f_contiguous else "C")
    return launcher.queue.upload(x.ravel("K")), x


def _to_numpy(x: Any) -> Any:
    if not is_cupy(x):
        return x
    with on_cuda(x.device.id):
        return x.get()


def _to_cupy(result: Any, owner: int | None) -> Any:
    """A result that CuPy cannot hold, for its type or for lack of memory, stays a NumPy array."""
    parts = result if isinstance(result, tuple) else (result,)
    if owner is None or isinstance(result, int) or parts[0].dtype == object:
        return result
    try:
        with on_cuda(owner) as cupy:
            sent = tuple(cupy.asarray(part) for part in parts)
    except DeviceError as error:
        emit("fallback", f"exact.matmul returns a NumPy array: {error}", reason=error.reason)
        return result
    return sent if isinstance(result, tuple) else sent[0]


def _record(**details: Any) -> None:
    if is_recording():
        record(_native.Run(_native.Plan(0)), op="matmul", **details)
