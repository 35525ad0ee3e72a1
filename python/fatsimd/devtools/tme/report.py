"""The model's results for some devices, as one document."""

from collections.abc import Sequence
from dataclasses import asdict

from fatsimd import _native
from fatsimd._errors import ArgumentError, UnsupportedError
from fatsimd.core.checks import thread_count, whole
from fatsimd.devtools.bench.report import Record
from fatsimd.devtools.tme import local
from fatsimd.devtools.tme.devices import DEVICES, KERNELS, PAPER
from fatsimd.devtools.tme.model import Device, Emulation, Kernel, ceiling, crossover, emulated, gemm, native

LOCAL = "local"
NAMES = (*DEVICES, LOCAL)
SIZES = (256, 512, 1024, 1536)
_ALIASES = {"rubin": "r200", "rubinr200": "r200", "thismachine": LOCAL}
_SIZE_LIMITS = 128, 8192  # smaller products are computed directly, not from residues


def make_report(
    names: Sequence[str] = (), sizes: Sequence[int] = SIZES, threads: int | None = None
) -> Record:
    """Without names: every device, and this machine if it can be modelled."""
    chosen = dict.fromkeys(map(_find, names or NAMES))
    sizes = [whole("a size", size, *_SIZE_LIMITS) for size in sizes]
    count = thread_count(threads) or _native.info()["threads"]
    report: Record = {"schema": 1, "devices": []}
    if projected := [name for name in chosen if name != LOCAL]:
        ours = [Emulation(f"fatsimd, {each}", local.fp8_alpha(each)) for each in ("fp64", "exact")]
        report["devices"] += [_projection(DEVICES[name], [PAPER, *ours]) for name in projected]
    if LOCAL in chosen:
        try:
            report["devices"].append(_measurement(sizes, count))
        except UnsupportedError as error:
            if names:
                raise
            report["local_reason"] = str(error)
    return report


def _find(name: str) -> str:
    plain = "".join(filter(str.isalnum, name.lower()))
    if (key := _ALIASES.get(plain, plain)) not in NAMES:
        raise ArgumentError(f"no device is named {name!r:.60}; the names are {', '.join(NAMES)}")
    return key


def _projection(device: Device, emulations: Sequence[Emulation]) -> Record:
    others = [each for each in DEVICES.values() if each is not device]
    return _described(device, "projection", [(emulation, KERNELS) for emulation in emulations]) | {
        "memory_bound_ratio": {each.name: device.bandwidth.value / each.bandwidth.value for each in others}
    }


def _measurement(sizes: Sequence[int], threads: int) -> Record:
    """On the CPU only GEMM is emulated. Every prediction is made before its product is timed."""
    calibration = local.calibrate(threads)
    cases = [(calibration.emulation(n), [gemm(n)._replace(name=f"GEMM, n = {n}")]) for n in sizes]
    checks = []
    for n, predicted in [(n, calibration.predicted_seconds(n)) for n in sizes]:
        measured = local.measured_seconds(n, threads)
        seconds = {"predicted_seconds": predicted, "measured_seconds": measured}
        checks.append({"n": n, **seconds, "error": predicted / measured - 1})
    described = _described(calibration.device, "measured", cases)
    return described | {"threads": threads, "calibration": local.CALIBRATION, "checks": checks}


def _described(device: Device, kind: str, cases: Sequence[tuple[Emulation, Sequence[Kernel]]]) -> Record:
    figures = {name: getattr(device, name)._asdict() for name in ("float64", "narrow", "bandwidth")}
    emulations = []
    for emulation, kernels in cases:
        rows = [_row(device, emulation, kernel) for kernel in kernels]
        emulations.append(asdict(emulation) | {"ceiling": ceiling(device, emulation), "kernels": rows})
    return {"name": device.name, "kind": kind, **figures, "ridge": device.ridge, "emulations": emulations}


def _row(device: Device, emulation: Emulation, kernel: Kernel) -> Record:
    plain, narrow = native(device, kernel), emulated(device, emulation, kernel)
    return kernel._asdict() | {
        "native": plain._asdict(),
        "emulated": narrow._asdict(),
        "speedup": narrow.per_second / plain.per_second,
        "crossover": crossover(device, emulation, kernel),
    }
