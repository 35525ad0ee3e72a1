"""Whether a device's narrow products are exact, and which of them are the faster."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fatsimd.core.events import emit
from fatsimd.exact.gpu import moduli
from fatsimd.exact.gpu.blocks import Block
from fatsimd.exact.gpu.kernels import LONGEST_CHUNK, SPAN, TILE
from fatsimd.exact.gpu.launcher import Launcher
from fatsimd.gpu.calibration import best_seconds
from fatsimd.gpu.errors import DeviceError, DeviceLostError, DeviceMemoryError, NoDeviceError

_FIRST_WITH_FP8 = 89  # compute capability
_USUAL_BOUND = 2.0**120  # on the sums of "fp64" with ordinary data


def choose(launcher: Launcher, asked: str | None) -> tuple[str, str]:
    """A substrate whose sums are exact here, and why it was taken."""
    if launcher.device.api == "opencl":
        return asked or "int8", f"{asked or 'int8'} runs in a plain kernel, as OpenCL has no tensor cores"
    if asked == "int8":
        note = "int8 was asked for"
    elif fault := _known_fault(launcher, "fp8"):
        note = f"fp8 cannot be used: {fault}"
        if asked:
            emit("fallback", f"exact.matmul takes int8 on {launcher.device}, since {note}", reason="no_fp8")
    elif asked:
        return "fp8", "fp8 was asked for"
    else:
        ratio = _cached(launcher, "ratio", float, lambda: _cost(launcher, "fp8") / _cost(launcher, "int8"))
        note = f"fp8's products take {ratio:.2f} times as long as int8's"
        if ratio < 1:
            return "fp8", note
    if fault := _known_fault(launcher, "int8"):
        raise NoDeviceError(f"int8 cannot be used on {launcher.device}: {fault}")
    return "int8", note


def _known_fault(launcher: Launcher, substrate: str) -> str:
    if substrate == "fp8" and launcher.device.traits.capability < _FIRST_WITH_FP8:
        return "the device has no fp8 unit"
    try:
        return str(_cached(launcher, substrate, str, lambda: _fault(launcher, substrate)))
    except (DeviceLostError, DeviceMemoryError):
        raise
    except DeviceError as error:  # the library is missing, or has no kernel for this device
        return str(error)


def _cached(launcher: Launcher, what: str, kind: type, find: Callable[[], Any]) -> Any:
    """Once for each kind of device, driver and cuBLAS."""
    from fatsimd.exact.gpu import cublas

    key = launcher.device.key(what, str(cublas.version()))
    return launcher.device.cached(f"exact-{key}", what, kind, find)


def _extremes(substrate: str, terms: int) -> NDArray[np.int16]:
    """Worst cases for an accumulator: the sums grow as fast as possible while their last bit still matters,
    and some then cancel."""
    random, largest = np.random.default_rng(0), 16 if substrate == "fp8" else -128
    lines = np.full((2 * TILE, terms), largest, np.int16)
    lines[1] = abs(largest) - 1
    for line, period in enumerate((16, 32, 64, 128), 2):
        lines[line, period - 1 :: period] = lines[line + 4, ::period] = 1
    lines[10:20][random.random((10, terms)) < 0.1] = abs(largest) - 1
    lines[16:26][random.random((10, terms)) < 0.02] = 1
    lines[24:28, terms // 2 :] = 1 - abs(largest)
    lines[28:] = random.integers(1 - abs(largest), abs(largest), (4, terms))
    return lines


def _as_bytes(substrate: str, values: NDArray[np.int16]) -> NDArray[np.uint8]:
    if substrate == "int8":
        return values.astype(np.uint8)
    bits = values.astype(np.float32).view(np.uint32)
    return np.where(values, bits >> 24 & 0x80 | (bits >> 20 & 0x7FF) - (120 << 3), 0).astype(np.uint8)


def _fault(launcher: Launcher, substrate: str) -> str:
    """Tensor cores may add fp8 products in fewer bits than float32 has, as Hopper's do between promotions."""
    dtype = np.float32 if substrate == "fp8" else np.int32
    for terms in (SPAN, LONGEST_CHUNK):
        lines = _extremes(substrate, terms)
        planes = np.stack([lines, lines[::-1]])  # a batch, as every product is
        block = Block(2, 1, len(lines), len(lines), terms)
        codes = launcher.queue.upload(_as_bytes(substrate, planes))
        sums, exact = launcher.device.buffer(block.buffers[2]), planes.astype(np.float64)
        expected = exact @ exact.swapaxes(1, 2)
        for times in (1, 2):
            launcher.multiply(substrate, block, codes, codes, sums, times > 1)
            found = launcher.queue.download(sums, expected.shape, dtype)
            if wrong := np.count_nonzero(found != times * expected):
                return f"{wrong} of {found.size} sums of {times * terms} terms are not exact"
    return ""


def _cost(launcher: Launcher, substrate: str) -> float:
    """The seconds that a usual product's planes take, at a size that fills the device."""
    side = -(-launcher.device.traits.units // 4) * SPAN
    block = Block(1, 1, side, side, side)
    values = np.random.default_rng(0).integers(-16, 17, (SPAN, side), np.int16)  # zeros would run faster
    codes = launcher.queue.upload(np.tile(_as_bytes(substrate, values), (side // SPAN, 1)))
    sums = launcher.device.buffer(block.buffers[2])

    def run() -> None:
        for _ in range(len(moduli.needed(substrate, _USUAL_BOUND)) * moduli.PRODUCTS[substrate]):
            launcher.multiply(substrate, block, codes, codes, sums, False)
        launcher.queue.finish()

    return best_seconds(run)
