"""The formula. Rates are per second, and a multiply-add is two operations."""

from dataclasses import dataclass
from typing import NamedTuple


class Figure(NamedTuple):
    value: float
    source: str


@dataclass(frozen=True)
class Device:
    name: str
    float64: Figure  # operations
    narrow: Figure  # operations of the units that emulate
    bandwidth: Figure  # bytes

    @property
    def ridge(self) -> float:
        """The intensity from which native float64 is bound by its units."""
        return self.float64.value / self.bandwidth.value


@dataclass(frozen=True)
class Emulation:
    name: str
    alpha: float  # narrow operations for each float64 operation
    beta: float = 1.0  # times the memory traffic
    gamma: float = 0.0  # seconds to rebuild one result
    overlaps: bool = True  # whether memory and the units work at once, or in turn


class Kernel(NamedTuple):
    name: str
    intensity: float  # float64 operations for each byte of the operands and the result
    operations: float  # for each result


class Speed(NamedTuple):
    per_second: float  # float64 operations
    bound: str  # what takes the most time


def gemm(n: int) -> Kernel:
    return Kernel("GEMM", 2 * n**3 / (3 * 8 * n**2), 2 * n)


def native(device: Device, kernel: Kernel) -> Speed:
    return min(
        Speed(device.float64.value, "compute"), Speed(kernel.intensity * device.bandwidth.value, "memory")
    )


def emulated(device: Device, how: Emulation, kernel: Kernel) -> Speed:
    seconds = {
        "compute": how.alpha / device.narrow.value,
        "memory": how.beta / (kernel.intensity * device.bandwidth.value),
        "rebuilding": how.gamma / kernel.operations,
    }
    total = (max if how.overlaps else sum)([seconds["compute"], seconds["memory"]]) + seconds["rebuilding"]
    return Speed(1 / total, max(seconds, key=lambda name: seconds[name]))


def ceiling(device: Device, how: Emulation) -> float:
    return device.narrow.value / how.alpha


def crossover(device: Device, how: Emulation, kernel: Kernel) -> float | None:
    """The intensity above which emulation is the faster, or None if it never is. As beta is at least 1,
    that lies where native speed is bound by its units."""
    spare, compute = 1 / device.float64.value - how.gamma / kernel.operations, 1 / ceiling(device, how)
    if spare <= compute:
        return None
    return how.beta / (device.bandwidth.value * (spare if how.overlaps else spare - compute))
