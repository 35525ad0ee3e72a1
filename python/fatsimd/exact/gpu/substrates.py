"""Whether a device's narrow products are exact, and which of them are the faster."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fatsimd.core.caches import read_record, write_record
from fatsimd.core.events import emit
from fatsimd.exact.gpu import moduli
from fatsimd.exact.gpu.blocks import Block
from fatsimd.exact.gpu.job import Job
from fatsimd.exact.gpu.kernels import LONGEST_CHUNK, SPAN, TILE
from fatsimd.gpu.calibration import best_seconds
from fatsimd.gpu.device import DeviceError, DeviceLostError, DeviceMemoryError, NoDeviceError

_SCHEMA = 1
_FIRST_WITH_FP8 = 89
_USUAL_BOUND = 2.0**120  # of "fp64" on ordinary data


def choose(job: Job, asked: str | None) -> tuple[str, str]:
    """A substrate whose sums are exact here, and why it was taken."""
    if job.device.api == "opencl":
        return asked or "int8", f"{asked or 'int8'} runs in a plain kernel, as OpenCL has no tensor cores"
    if asked == "int8":
        note = "int8 was asked for"
    elif fault := _known_fault(job, "fp8"):
        note = f"fp8 cannot be used: {fault}"
        if asked:
            emit("fallback", f"exact.matmul takes int8 on {job.device}, since {note}", reason="no_fp8")
    elif asked:
        return "fp8", "fp8 was asked for"
    else:
        ratio = _remembered(job, "ratio", float, lambda: _cost(job, "fp8") / _cost(job, "int8"))
        note = f"fp8's products take {ratio:.2f} times as long as int8's"
        if ratio < 1:
            return "fp8", note
    if fault := _known_fault(job, "int8"):
        raise NoDeviceError(f"int8 cannot be used on {job.device}: {fault}")
    return "int8", note


def _known_fault(job: Job, substrate: str) -> str:
    if substrate == "fp8" and job.device.traits.capability < _FIRST_WITH_FP8:
        return "the device has no fp8 unit"
    try:
        return str(_remembered(job, substrate, str, lambda: _fault(job, substrate)))
    except (DeviceLostError, DeviceMemoryError):
        raise
    except DeviceError as error:  # the library is missing, or has no kernel for this device
        return str(error)


def _remembered(job: Job, what: str, kind: type, find: Callable[[], Any]) -> Any:
    """Once for each kind of device, driver and cuBLAS."""
    from fatsimd.exact.gpu import cublas

    name = f"gpu/exact-{job.device.key(what, str(cublas.version()))}.json"
    found = (read_record(name, _SCHEMA) or {}).get(what)
    if not isinstance(found, kind):
        found = find()
        write_record(name, _SCHEMA, {"device": job.device.traits.name, what: found})
    return found


def _extremes(substrate: str, terms: int) -> NDArray[np.int16]:
    """Lines whose sums grow as fast as any can while their last bit still counts, or cancel afterwards."""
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


def _encoded(substrate: str, values: NDArray[np.int16]) -> NDArray[np.uint8]:
    if substrate == "int8":
        return values.astype(np.uint8)
    bits = values.astype(np.float32).view(np.uint32)
    return np.where(values, bits >> 24 & 0x80 | (bits >> 20 & 0x7FF) - (120 << 3), 0).astype(np.uint8)


def _fault(job: Job, substrate: str) -> str:
    """Tensor cores may add fp8 products in fewer bits than float32 has, as Hopper's do between promotions."""
    for terms in (SPAN, LONGEST_CHUNK):
        lines = _extremes(substrate, terms)
        planes = np.stack([lines, lines[::-1]])  # a batch, as every product is
        block, codes = Block(2, 1, len(lines), len(lines), terms), job.upload(_encoded(substrate, planes))
        sums, exact = job.device.buffer(block.buffers[2]), planes.astype(np.float64)
        expected = exact @ exact.swapaxes(1, 2)
        for times in (1, 2):
            job.multiply(substrate, block, codes, codes, sums, times > 1)
            found = job.download(sums, expected.shape, np.float32 if substrate == "fp8" else np.int32)
            if wrong := np.count_nonzero(found != times * expected):
                return f"{wrong} of {found.size} sums of {times * terms} terms are not exact"
    return ""


def _cost(job: Job, substrate: str) -> float:
    """The seconds that a usual product's planes take, at a size that fills the device."""
    side = -(-job.device.traits.units // 4) * SPAN
    block = Block(1, 1, side, side, side)
    values = np.random.default_rng(0).integers(-16, 17, (SPAN, side), np.int16)  # zeros would run faster
    codes = job.upload(np.tile(_encoded(substrate, values), (side // SPAN, 1)))
    sums = job.device.buffer(block.buffers[2])

    def run() -> None:
        for _ in range(len(moduli.needed(substrate, _USUAL_BOUND)) * moduli.PRODUCTS[substrate]):
            job.multiply(substrate, block, codes, codes, sums, False)
        job.queue.finish()

    return best_seconds(run)
