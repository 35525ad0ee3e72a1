"""Checks and measures every GPU back end against the CPU."""

import dataclasses
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fatsimd import gpu
from fatsimd.devtools.gpu.results import Check, Figure, Size
from fatsimd.gpu import calibration, selfcheck
from fatsimd.gpu.device import Device
from fatsimd.gpu.errors import DeviceError

# Modules here. `verify(devices, size)` yields checks, and `bench(devices, size)` figures and checks, for the
# devices of one API that passed the self-check.
SUITES = ("dsp", "exact")

_SCHEMA = 1


def _describe(device: Device) -> dict[str, Any]:
    record = {"device": device.label, **dataclasses.asdict(device.traits)}
    try:
        faults = selfcheck.faults(device, afresh=True)
        return record | {"faults": faults, "speeds": calibration.speeds(device, afresh=True)._asdict()}
    except DeviceError as error:
        return record | {"faults": [str(error)], "speeds": None}


def _results(suite: str, part: str, devices: list[Device], size: Size) -> Iterator[Check | Figure]:
    try:
        yield from getattr(importlib.import_module(f"fatsimd.devtools.gpu.{suite}"), part)(devices, size)
    except DeviceError as error:
        yield Check(f"{suite}: {part}", devices[0].api, str(error))


def examine(
    suites: Sequence[str], parts: Sequence[str], size: Size | None, progress: Callable[[str], object]
) -> dict[str, Any]:
    """`parts` are "verify" and "bench". Without a size, it is the full one for GPUs only."""
    report: dict[str, Any] = {"schema": _SCHEMA, "devices": [], "missing": {}, "checks": [], "figures": []}
    for api in gpu.APIS:
        try:
            found = gpu.devices(api)
        except DeviceError as error:
            report["missing"][api] = str(error)
            continue
        described = {device: _describe(device) for device in found}
        report["devices"] += described.values()
        working = [device for device, record in described.items() if not record["faults"]]
        gpus = [device for device in working if not device.traits.is_cpu]
        chosen = size or ("full" if gpus else "small")
        for suite, part in ((suite, part) for part in parts for suite in suites if working):
            progress(f"{api}: {part} {suite}")
            for result in _results(suite, part, gpus or working if part == "bench" else working, chosen):
                if isinstance(result, Check):
                    report["checks"].append(result._asdict())
                    continue
                judged = result.target and gpus and chosen == "full"
                figure = {"ratio": dataclasses.asdict(result.ratio), "size": chosen, "on_gpu": bool(gpus)}
                met = result.ratio.estimate >= (result.target or 0) if judged else None
                report["figures"].append(result._asdict() | figure | {"met": met})
    faults = [*(each["faults"] for each in report["devices"]), *(each["fault"] for each in report["checks"])]
    return report | {"ok": bool(report["devices"]) and not any(faults)}
