"""Runs the gates, and keeps the history."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fatsimd._errors import ArgumentError, Error
from fatsimd.core.checks import real, thread_count, whole
from fatsimd.devtools.bench.report import Record
from fatsimd.devtools.gate import behaviour, performance, state
from fatsimd.devtools.gate.candidate import CANNOT_JUDGE, Candidate, Failed, Unjudged, Verdict
from fatsimd.devtools.gate.memory import memory

# Performance comes before memory, whose compilers would leave the machine hot.
GATES = ("correctness", "instructions", "switches", "rollback", "performance", "memory")


@dataclass(frozen=True)
class GateConfig:
    folder: Path  # of the state
    source: Path = Path()
    model: str | None = None
    quant: str | None = None
    threads: int | None = None
    gates: tuple[str, ...] = GATES
    threshold: float = 10.0  # per cent
    repetitions: int = 5  # in each process
    waiver: performance.Waiver | None = None


def judge(config: GateConfig, announce: Callable[[str, Verdict], None]) -> Record:
    """Every gate runs, whatever the others said, so that one run shows all that is wrong."""
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    run: Record = {"time": now, "commit": None, "gates": {}, "flags": []}
    with _candidate(config) as candidate:
        checks: dict[str, Callable[[], str | Verdict]] = {
            "correctness": lambda: behaviour.correctness(candidate, _baseline_if_any(candidate, config)),
            "instructions": lambda: behaviour.instructions(candidate),
            "switches": lambda: behaviour.switches(candidate),
            "rollback": lambda: behaviour.rollback(candidate),
            "performance": lambda: _performance(candidate, config, run),
            "memory": lambda: memory(candidate, config.source, config.folder),
        }
        for gate in (gate for gate in GATES if gate in config.gates):
            verdict = _verdict(checks[gate])
            run["gates"][gate] = verdict._asdict()
            announce(gate, verdict)
        with contextlib.suppress(Error):
            run["commit"] = candidate.info["build"]["commit"]
    statuses = {verdict["status"] for verdict in run["gates"].values()}
    run["exit"] = 1 if "failed" in statuses else CANNOT_JUDGE if "unjudged" in statuses else 0
    run["release"] = not run["exit"] and len(run["gates"]) == len(GATES)
    state.remember(config.folder, run)
    return {"schema": state.SCHEMA, **run}


def record_baseline(config: GateConfig) -> Record:
    """The build must first pass the correctness gate. Any waiver was for the old baseline, and is removed."""
    with _candidate(config) as candidate:
        behaviour.correctness(candidate, None)
        key, threads = performance.find_case(candidate, config.threads)
        baseline = {
            "key": key,
            "date": state.today().isoformat(),
            "build": candidate.info["build"],
            **{name: candidate.probe()[name] for name in behaviour.DIGESTS},
            "speeds": performance.measure_speeds(candidate, threads, config.repetitions),
        }
    state.write(config.folder, f"baselines/{key}", baseline)
    state.remove(config.folder, f"waivers/{key}")
    return {"schema": state.SCHEMA, **baseline}


@contextlib.contextmanager
def _candidate(config: GateConfig) -> Iterator[Candidate]:
    if not config.gates or not set(config.gates) <= set(GATES):
        raise ArgumentError(f"--only is {','.join(config.gates)!r}; the gates are {', '.join(GATES)}")
    if config.waiver and "performance" not in config.gates:
        raise ArgumentError("only the performance gate can be waived")
    real("--threshold", config.threshold, 0.1, 50)
    whole("--repetitions", config.repetitions, 1)
    thread_count(config.threads)
    config.folder.mkdir(parents=True, exist_ok=True)  # fails before the work, not after it
    with tempfile.TemporaryDirectory(prefix="fatsimd-gate-") as scratch:
        yield Candidate(config.model, config.quant, Path(scratch))


def _verdict(check: Callable[[], str | Verdict]) -> Verdict:
    try:
        outcome = check()
    except Failed as error:
        return Verdict("failed", str(error))
    except (Error, OSError) as error:
        return Verdict("unjudged", str(error))
    return outcome if isinstance(outcome, Verdict) else Verdict("passed", outcome)


def _baseline_if_any(candidate: Candidate, config: GateConfig) -> Record | None:
    """A missing model must not keep a wrong kernel from being found."""
    with contextlib.suppress(Unjudged):
        return performance.read_baseline(config.folder, performance.find_case(candidate, config.threads)[0])
    return None


def _performance(candidate: Candidate, config: GateConfig, run: Record) -> Verdict:
    key, threads = performance.find_case(candidate, config.threads)
    if not (baseline := performance.read_baseline(config.folder, key)):
        raise Unjudged(
            "there is no sound baseline for this machine, model and thread count; install a build that you "
            "trust, and run the same command with --record-baseline"
        )
    if config.waiver:
        performance.grant(config.folder, key, config.waiver)
    speeds = performance.measure_speeds(candidate, threads, config.repetitions)
    earlier = [each.get("speeds") for each in state.history(config.folder) if each.get("key") == key]
    references = {"the baseline": baseline["speeds"], "in the run before": earlier[-1] if earlier else None}
    run.update(key=key, speeds=speeds, flags=performance.drops(speeds, references))
    verdict = performance.compare(speeds, baseline["speeds"], config.threshold / 100)
    if "scheduler_digest" not in baseline:  # it is older than the benchmark of the scheduler
        note = "the baseline timed bare forward passes, and this build also its scheduler and sampling"
        verdict = Verdict(verdict.status, f"{verdict.detail} ({note})")
    return performance.with_waiver(verdict, config.folder, key)
