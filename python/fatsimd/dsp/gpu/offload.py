"""Decides where a batch runs, runs it there, and says why."""

from dataclasses import dataclass, field
from typing import Any

from fatsimd import gpu
from fatsimd.core.events import emit
from fatsimd.dsp.driver.executables import Executable
from fatsimd.dsp.gpu import costs, dispatch, emitter
from fatsimd.dsp.gpu.dataflow import make_dataflow
from fatsimd.dsp.runtime.clips import ClipBatch
from fatsimd.gpu import selfcheck
from fatsimd.gpu.device import Device
from fatsimd.gpu.errors import DeviceError, NoDeviceError

_GAIN = 1.5  # the speed-up that a forecast must promise, since it is rough
_MANY_CLIPS = 64  # this many fill a device even with short spans, which need smaller rings
_SHORT_SPAN, _LONG_SPAN = 1 << 12, 1 << 17


@dataclass
class Outcome:
    reason: str
    note: str
    left: list[int]  # the clips that the CPU must render
    reports: list[dispatch.DeviceReport] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)  # for the receipt


def code_for(executable: Executable, lengths: list[int]) -> emitter.Code:
    short = len(lengths) >= _MANY_CLIPS or max(lengths) <= 2 * _SHORT_SPAN
    flow = make_dataflow(executable.graph, executable.options)
    return emitter.emit(flow, _SHORT_SPAN if short else _LONG_SPAN)


def _usable(devices: list[Device], fast: bool) -> list[Device]:
    """Those that pass the self-check, which `fast` waives. CPU devices are used only if there is no GPU."""
    usable, refusals = [], list[DeviceError]()
    for device in [each for each in devices if not each.traits.is_cpu] or devices:
        try:
            if not fast and (faults := selfcheck.faults(device)):
                raise NoDeviceError(
                    f'{device} does not give the CPU\'s bits ({faults[0]}); it needs numerics="fast"'
                )
            usable.append(device)
        except DeviceError as error:
            refusals.append(error)
    if not usable:
        raise refusals[0]
    for refusal in refusals:
        emit("fallback", f"{refusal}. The other devices do the work", reason=refusal.reason)
    return usable


def _run(
    batch: ClipBatch, code: emitter.Code, devices: list[Device], outcome: Outcome, requested: bool
) -> Outcome:
    outcome.reports, outcome.left = dispatch.run(batch, code, devices)
    for report in outcome.reports:
        if failure := report.failure:
            if outcome.left and requested:
                raise failure
            instead = (
                f"The CPU renders {len(outcome.left)} clip(s)" if outcome.left else "Another device took over"
            )
            outcome.reason, outcome.note = failure.reason, f"{failure}. {instead}"
            emit("fallback", outcome.note, reason=failure.reason, device=report.device.label)
    return outcome


def requested_devices(executable: Executable, api: str) -> list[Device]:
    return _usable(gpu.devices(api), executable.options.fast)


def render_on(batch: ClipBatch, devices: list[Device]) -> Outcome:
    """For a back end that the user named. Raises a DeviceError if the devices cannot finish the batch."""
    outcome = Outcome("requested", f'backend="{devices[0].api}"', [])
    return _run(batch, code_for(batch.executable, batch.lengths), devices, outcome, requested=True)


def _first_gpus(fast: bool) -> list[Device]:
    """The usable GPUs of the first API that has any."""
    refusals = list[DeviceError]()
    for api in gpu.APIS:
        try:
            if gpus := [device for device in gpu.devices(api) if not device.traits.is_cpu]:
                return _usable(gpus, fast)
            refusals.append(NoDeviceError(f"the only {api} devices are CPUs, whose own kernels are faster"))
        except DeviceError as error:
            refusals.append(error)
    raise type(refusals[0])("; ".join(map(str, refusals)))


def render_if_faster(batch: ClipBatch, threads: int) -> Outcome:
    """For the back end "auto". It never raises a DeviceError, but leaves the clips to the CPU."""
    every = list(range(len(batch.lengths)))
    try:
        found = _first_gpus(batch.executable.options.fast)
        code = code_for(batch.executable, batch.lengths)
        devices, forecast = costs.best_devices(batch, code, found)
    except DeviceError as error:
        if gpu.is_wanted():
            emit("fallback", f"the CPU renders the batch: {error}", reason=error.reason)
        return Outcome(error.reason, str(error), every)
    on_cpu = costs.cpu_seconds(batch, threads)
    note = (
        f"about {on_cpu:.3g} s on the CPU, and {forecast.seconds:.3g} s on {', '.join(map(str, devices))}, "
        f"bound by {forecast.bound}"
    )
    facts = {"forecast": {"cpu": on_cpu, "device": forecast.seconds, **forecast._asdict()}}
    if on_cpu < _GAIN * forecast.seconds:
        return Outcome("no_gain", note, every, facts=facts)
    return _run(batch, code, devices, Outcome("faster", note, [], facts=facts), requested=False)
