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
from fatsimd.devtools.gate.candidate import Candidate
from fatsimd.devtools.gate.memory import memory
from fatsimd.devtools.gate.verdict import CANNOT_JUDGE, Failed, Unjudged, Verdict

# Performance comes before memory, whose compilers would leave the machine hot.
GATES = ("correctness", "instructions", "switches", "rollback", "performance", "memory")


@dataclass(frozen=True)
class Options:
    folder: Path  # of the state
    source: Path = Path()
    model: str | None = None
    quant: str | None = None
    threads: int | None = None
    gates: tuple[str, ...] = GATES
    threshold: float = 10.0  # per cent
    repetitions: int = 5  # in each process
    waiver: performance.Waiver | None = None


def judge(options: Options, announce: Callable[[str, Verdict], None] = lambda gate, verdict: None) -> Record:
    """Every gate runs, whatever the others said, so that one run shows all that is wrong."""
    run: Record = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "commit": None,
        "gates": {},
        "flags": [],
    }
    with _candidate(options) as candidate:
        checks: dict[str, Callable[[], str | Verdict]] = {
            "correctness": lambda: behaviour.correctness(candidate, _baseline_if_any(candidate, options)),
            "instructions": lambda: behaviour.instructions(candidate),
            "switches": lambda: behaviour.switches(candidate),
            "rollback": lambda: behaviour.rollback(candidate),
            "performance": lambda: _performance(candidate, options, run),
            "memory": lambda: memory(candidate, options.source, options.folder),
        }
        for gate in (gate for gate in GATES if gate in options.gates):
            verdict = _verdict(checks[gate])
            run["gates"][gate] = verdict._asdict()
            announce(gate, verdict)
        with contextlib.suppress(Error):
            run["commit"] = candidate.info["build"]["commit"]
    statuses = {verdict["status"] for verdict in run["gates"].values()}
    run["exit"] = 1 if "failed" in statuses else CANNOT_JUDGE if "unjudged" in statuses else 0
    run["release"] = not run["exit"] and len(run["gates"]) == len(GATES)
    state.remember(options.folder, run)
    return {"schema": state.SCHEMA, **run}


def record_baseline(options: Options) -> Record:
    """Of a build that is correct in itself. A waiver was for the old baseline, and ends with it."""
    with _candidate(options) as candidate:
        behaviour.correctness(candidate, None)
        baseline = {
            "key": _key(candidate, options),
            "date": state.today().isoformat(),
            "build": candidate.info["build"],
            "digest": candidate.witness()["digest"],
            "speeds": performance.measure_speeds(
                candidate, _threads(candidate, options), options.repetitions
            ),
        }
    state.write(options.folder, f"baselines/{baseline['key']}", baseline)
    state.remove(options.folder, f"waivers/{baseline['key']}")
    return {"schema": state.SCHEMA, **baseline}


@contextlib.contextmanager
def _candidate(options: Options) -> Iterator[Candidate]:
    if not options.gates or not set(options.gates) <= set(GATES):
        raise ArgumentError(f"--only is {','.join(options.gates)!r}; the gates are {', '.join(GATES)}")
    if options.waiver and "performance" not in options.gates:
        raise ArgumentError("only the performance gate can be waived")
    real("--threshold", options.threshold, 0.1, 50)
    whole("--repetitions", options.repetitions, 1)
    thread_count(options.threads)
    options.folder.mkdir(parents=True, exist_ok=True)  # fails before the work, not after it
    with tempfile.TemporaryDirectory(prefix="fatsimd-gate-") as scratch:
        yield Candidate(options.model, options.quant, Path(scratch))


def _verdict(check: Callable[[], str | Verdict]) -> Verdict:
    try:
        outcome = check()
    except Failed as error:
        return Verdict("failed", str(error))
    except (Error, OSError) as error:
        return Verdict("unjudged", str(error))
    return outcome if isinstance(outcome, Verdict) else Verdict("passed", outcome)


def _threads(candidate: Candidate, options: Options) -> int:
    return options.threads or int(candidate.info["threads"])


def _key(candidate: Candidate, options: Options) -> str:
    return performance.case_key(candidate, _threads(candidate, options))


def _baseline_if_any(candidate: Candidate, options: Options) -> Record | None:
    """A missing model must not keep a wrong kernel from being found."""
    with contextlib.suppress(Unjudged):
        return performance.read_baseline(options.folder, _key(candidate, options))
    return None


def _performance(candidate: Candidate, options: Options, run: Record) -> Verdict:
    key = _key(candidate, options)
    if not (baseline := performance.read_baseline(options.folder, key)):
        raise Unjudged(
            "there is no sound baseline for this machine, model and thread count; install a build that you "
            "trust, and run the same command with --record-baseline"
        )
    if options.waiver:
        performance.grant(options.folder, key, options.waiver)
    speeds = performance.measure_speeds(candidate, _threads(candidate, options), options.repetitions)
    earlier = [each.get("speeds") for each in state.history(options.folder) if each.get("key") == key]
    references = {"the baseline": baseline["speeds"], "in the run before": earlier[-1] if earlier else None}
    run.update(key=key, speeds=speeds, flags=performance.drops(speeds, references))
    verdict = performance.compare(speeds, baseline["speeds"], options.threshold / 100)
    return performance.with_waiver(verdict, options.folder, key)
