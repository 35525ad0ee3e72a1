"""Speed against a baseline that was recorded for the same machine, model and thread count."""

import datetime
import hashlib
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from fatsimd._errors import ArgumentError
from fatsimd.core.events import emit
from fatsimd.core.statistics import percentile, ratio_interval
from fatsimd.devtools.bench.report import Record
from fatsimd.devtools.bench.sections.llm.summary import TESTS
from fatsimd.devtools.gate import state
from fatsimd.devtools.gate.candidate import Candidate, Unjudged, Verdict

CONFIDENCE = 0.95
FLAGGED_DROP = 0.10
LONGEST_WAIVER = datetime.timedelta(days=30)
PROCESSES = 3  # the placement of a process's memory shifts all its samples, so they come from several
_WORK = ("--prompt", "256", "--generate", "32")

Speeds = Mapping[str, list[float]]  # tokens per second, by test


class Waiver(NamedTuple):
    reason: str
    until: datetime.date  # its last day


def find_case(candidate: Candidate, threads: int | None) -> tuple[str, int]:
    """The key of the baseline, and the number of threads to measure on."""
    # The instruction set is left out, so that a build which has lost one is judged, and found slower.
    threads = threads or int(candidate.info["threads"])
    cpu, model = candidate.info["cpu"], candidate.probe()["model"]
    if not model[0]:
        raise Unjudged("the model's files changed while they were read")
    facts = [cpu["architecture"], cpu["name"]["value"], cpu["allowed_cpus"], threads, model, _WORK]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16], threads


def measure_speeds(candidate: Candidate, threads: int, repetitions: int) -> Speeds:
    """Untuned, since tunings belong to one build, but under the user's kill switches."""
    words = ["bench", "--only", "model", *_WORK, "--seconds", "0", f"--threads={threads}", f"-r{repetitions}"]
    words += [f"--{name}={value}" for name in ("model", "quant") if (value := getattr(candidate, name))]
    switches: dict[str, Any] = {
        name: value for name in ("ISA", "DISABLE") if (value := os.environ.get(f"FATSIMD_{name}"))
    }
    cases = [candidate.command(*words, **switches)["models"][0] for _ in range(PROCESSES)]
    return {
        name: [speed for case in cases for speed in case[name]["tokens_per_second"]["samples"]]
        for name in TESTS
    }


def read_baseline(folder: Path, key: str) -> Record | None:
    baseline = state.read(folder, f"baselines/{key}") or {}
    build = baseline.get("build")
    sound = isinstance(build, dict) and "numerics" in build and "digest" in baseline
    return baseline if sound and _are_speeds(baseline.get("speeds")) else None


def _are_speeds(speeds: object) -> TypeGuard[Speeds]:
    return isinstance(speeds, dict) and all(
        isinstance(samples := speeds.get(name), list)
        and len(samples) > 1
        and all(isinstance(speed, int | float) and 0 < speed < math.inf for speed in samples)
        for name in TESTS
    )


def compare(speeds: Speeds, baseline: Speeds, threshold: float) -> Verdict:
    """Noise never passes: a pass needs an interval that rules a drop of `threshold` out."""
    ratios = {name: ratio_interval(speeds[name], baseline[name], CONFIDENCE, paired=False) for name in TESTS}
    figures = ", ".join(f"{name} {r.estimate:.2f} [{r.low:.2f}, {r.high:.2f}]" for name, r in ratios.items())
    figures += " times the baseline"
    if any(ratio.estimate < 1 - threshold and ratio.high < 1 for ratio in ratios.values()):
        emit("regression", figures, ratios={name: ratio.estimate for name, ratio in ratios.items()})
        return Verdict("failed", f"a significant drop of over {100 * threshold:g}%: {figures}")
    if any(ratio.low < 1 - threshold for ratio in ratios.values()):
        return Verdict(
            "unjudged",
            f"too noisy to rule out a drop of {100 * threshold:g}%: {figures}; "
            "keep the machine idle, or raise --repetitions",
        )
    return Verdict("passed", figures)


def drops(speeds: Speeds, earlier: Mapping[str, object]) -> list[str]:
    """A warning for each median that has dropped, even if that is not significant, or is waived."""
    flags = []
    for occasion, before in earlier.items():
        if not _are_speeds(before):
            continue
        for name in TESTS:
            drop = 1 - percentile(speeds[name], 50) / percentile(before[name], 50)
            if drop > FLAGGED_DROP:
                flags.append(f"{name} is {drop:.0%} slower than {occasion}")
    return flags


def checked_waiver(reason: object, until: object, granted: datetime.date) -> Waiver:
    if not isinstance(reason, str) or not reason.strip():
        raise ArgumentError("a waiver needs a reason: --waive REASON --until YYYY-MM-DD")
    try:
        last_day = datetime.date.fromisoformat(str(until))
    except ValueError:
        raise ArgumentError("a waiver needs its last day: --until YYYY-MM-DD") from None
    if not granted <= last_day <= granted + LONGEST_WAIVER:
        raise ArgumentError(f"--until is {last_day}; it must be from {granted} to {granted + LONGEST_WAIVER}")
    return Waiver(reason.strip(), last_day)


def grant(folder: Path, key: str, waiver: Waiver) -> None:
    dates = {"granted": state.today().isoformat(), "until": waiver.until.isoformat()}
    state.write(folder, f"waivers/{key}", {"reason": waiver.reason, **dates})


def with_waiver(verdict: Verdict, folder: Path, key: str) -> Verdict:
    if verdict.status == "passed" or not (record := state.read(folder, f"waivers/{key}")):
        return verdict
    try:
        granted = min(datetime.date.fromisoformat(str(record.get("granted"))), state.today())
        waiver = checked_waiver(record.get("reason"), record.get("until"), granted)
    except ValueError:
        return Verdict(verdict.status, f"{verdict.detail}; its waiver is not valid")
    if waiver.until < state.today():
        return Verdict(verdict.status, f"{verdict.detail}; its waiver expired after {waiver.until}")
    return Verdict("waived", f"until {waiver.until}, because {waiver.reason}: {verdict.detail}")
