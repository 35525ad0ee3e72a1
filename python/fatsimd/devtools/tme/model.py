"""The model's formulas. Rates are per second, and a multiply-add is two operations."""

from dataclasses import dataclass
from typing import NamedTuple


class Figure(NamedTuple):
    value: float
    source: str


@dataclass(frozen=True)
class Device:
    name: str
    float64: Figure  # operations per second
    narrow: Figure  # operations per second of the fp8 or int8 units that emulate float64
    bandwidth: Figure  # bytes per second

    @property
    def ridge(self) -> float:
        """The arithmetic intensity above which native float64 is compute-bound."""
        return self.float64.value / self.bandwidth.value


@dataclass(frozen=True)
class Emulation:
    name: str
    alpha: float  # narrow operations for each float64 operation
    beta: float = 1.0  # the memory traffic over that of native float64
    gamma: float = 0.0  # seconds to rebuild one result
    overlaps: bool = True  # whether memory traffic and arithmetic overlap, or their times add up


class Kernel(NamedTuple):
    name: str
    intensity: float  # float64 operations for each byte of the operands and the result
    operations: float  # float64 operations for each element of the result


class Speed(NamedTuple):
    per_second: float  # float64 operations
    bound: str  # what takes the most time


def gemm(n: int) -> Kernel:
    return Kernel("GEMM", 2 * n**3 / (3 * 8 * n**2), 2 * n)


def native(device: Device, kernel: Kernel) -> Speed:
    streaming = Speed(kernel.intensity * device.bandwidth.value, "memory")
    return min(Speed(device.float64.value, "compute"), streaming)


def emulated(device: Device, emulation: Emulation, kernel: Kernel) -> Speed:
    seconds = {
        "compute": emulation.alpha / device.narrow.value,
        "memory": emulation.beta / (kernel.intensity * device.bandwidth.value),
        "rebuilding": emulation.gamma / kernel.operations,
    }
    compute, memory, rebuilding = seconds.values()
    total = (max(compute, memory) if emulation.overlaps else compute + memory) + rebuilding
    return Speed(1 / total, max(seconds, key=lambda name: seconds[name]))


def ceiling(device: Device, emulation: Emulation) -> float:
    return device.narrow.value / emulation.alpha


def crossover(device: Device, emulation: Emulation, kernel: Kernel) -> float | None:
    """The intensity above which emulation is the faster, or None if it never is. As beta is at least 1,
    that point lies where native float64 is compute-bound."""
    spare = 1 / device.float64.value - emulation.gamma / kernel.operations
    compute = 1 / ceiling(device, emulation)
    if spare <= compute:
        return None
    return emulation.beta / (device.bandwidth.value * (spare if emulation.overlaps else spare - compute))
