"""Decides where a batch runs, runs it there, and says why."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fatsimd import gpu
from fatsimd.core.events import emit
from fatsimd.dsp.driver.executables import Executable
from fatsimd.dsp.gpu import costs, dispatch, emitter
from fatsimd.dsp.gpu.dataflow import make_flow
from fatsimd.dsp.runtime.clips import Job
from fatsimd.gpu import selfcheck
from fatsimd.gpu.device import Device, DeviceError, NoDeviceError

_GAIN = 1.5  # that a forecast must promise, since it is rough
_MANY_CLIPS = 64  # they fill a device with short spans, and so with small rings
_SHORT_SPAN, _LONG_SPAN = 1 << 12, 1 << 17


@dataclass
class Outcome:
    reason: str
    note: str
    left: list[int]  # the clips that the CPU must render
    accounts: list[dispatch.Account] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)  # for the receipt


def code_for(plan: Executable, lengths: list[int]) -> emitter.Code:
    short = len(lengths) >= _MANY_CLIPS or max(lengths) <= 2 * _SHORT_SPAN
    return emitter.emit(make_flow(plan.graph, plan.options), _SHORT_SPAN if short else _LONG_SPAN)


def _fit_devices(devices: list[Device], fast: bool) -> list[Device]:
    """Those that work and, unless bits may change, give the CPU's. A CPU only stands in for lack of GPUs."""
    fit, refusals = [], list[DeviceError]()
    for device in [each for each in devices if not each.traits.is_cpu] or devices:
        try:
            if not fast and (faults := selfcheck.faults(device)):
                raise NoDeviceError(
                    f'{device} does not give the CPU\'s bits ({faults[0]}); it needs numerics="fast"'
                )
            fit.append(device)
        except DeviceError as error:
            refusals.append(error)
    if not fit:
        raise refusals[0]
    for refusal in refusals:
        emit("fallback", f"{refusal}. The other devices do the work", reason=refusal.reason)
    return fit


def _run(job: Job, code: emitter.Code, devices: list[Device], outcome: Outcome, insisted: bool) -> Outcome:
    outcome.accounts, outcome.left = dispatch.run(job, code, devices)
    for account in outcome.accounts:
        if failure := account.failure:
            if outcome.left and insisted:
                raise failure
            instead = (
                f"The CPU renders {len(outcome.left)} clip(s)" if outcome.left else "Another device took over"
            )
            outcome.reason, outcome.note = failure.reason, f"{failure}. {instead}"
            emit("fallback", outcome.note, reason=failure.reason, device=account.device.label)
    return outcome


def insisted_devices(plan: Executable, api: str) -> list[Device]:
    return _fit_devices(gpu.devices(api), plan.options.fast)


def insist(job: Job, devices: list[Device]) -> Outcome:
    outcome = Outcome("requested", f'backend="{devices[0].api}"', [])
    return _run(job, code_for(job.plan, job.lengths), devices, outcome, insisted=True)


def _gpus(fast: bool) -> list[Device]:
    """Those of the first API that has any."""
    refusals = list[DeviceError]()
    for api in gpu.APIS:
        try:
            if real := [device for device in gpu.devices(api) if not device.traits.is_cpu]:
                return _fit_devices(real, fast)
            refusals.append(NoDeviceError(f"the only {api} devices are CPUs, whose own kernels are faster"))
        except DeviceError as error:
            refusals.append(error)
    raise type(refusals[0])("; ".join(map(str, refusals)))


def consider(job: Job, cpu_seconds: Callable[[], float]) -> Outcome:
    """Never raises a DeviceError."""
    every = list(range(len(job.lengths)))
    try:
        found = _gpus(job.plan.options.fast)
        code = code_for(job.plan, job.lengths)
        devices, forecast = costs.best_devices(job, code, found)
    except DeviceError as error:
        if gpu.is_wanted():
            emit("fallback", f"the CPU renders the batch: {error}", reason=error.reason)
        return Outcome(error.reason, str(error), every)
    on_cpu = cpu_seconds()
    note = (
        f"about {on_cpu:.3g} s on the CPU, and {forecast.seconds:.3g} s on {', '.join(map(str, devices))}, "
        f"bound by {forecast.bound}"
    )
    facts = {"forecast": {"cpu": on_cpu, "device": forecast.seconds, **forecast._asdict()}}
    if on_cpu < _GAIN * forecast.seconds:
        return Outcome("no_gain", note, every, facts=facts)
    return _run(job, code, devices, Outcome("faster", note, [], facts=facts), insisted=False)
