"""Times the races of the exact functions. A BLAS takes its thread count when it is loaded, so each count
gets a process of its own."""

import json
import os
import subprocess
import sys
import time
from typing import TYPE_CHECKING, Any

from fatsimd._errors import Error
from fatsimd.core.statistics import percentile
from fatsimd.devtools.bench.blas import THREAD_VARIABLES
from fatsimd.devtools.bench.report import Record

if TYPE_CHECKING:
    from fatsimd.devtools.bench.races import Call, Race

_TURN = 3  # times the seconds of a kernel's sample
SPIN_SECONDS = 0.12  # for which a BLAS's idle threads would take cores from the next turn


def in_a_process(module: str, threads: int, *arguments: float) -> Any:
    """Runs a module, which gets its arguments, the threads first, and gives its result, as JSON."""
    command = [sys.executable, "-m", module, json.dumps([threads, *arguments])]
    environment = os.environ | dict.fromkeys(THREAD_VARIABLES, str(threads))
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"its process ended with {done.returncode}"
        raise Error(f"the exact functions could not be timed: {cause}")
    return json.loads(done.stdout)


def measure_exact(threads: int, repetitions: int, seconds: float, shrink: int = 1) -> list[Record]:
    rows: list[Record] = in_a_process(__name__, threads, repetitions, seconds, shrink)
    return rows


def run_race(race: "Race", threads: int, repetitions: int, seconds: float) -> Record:
    """The sides take turns, after a first call each, which must give about the same result."""
    import numpy as np

    sides = {"fatsimd": race.ours} | {label: call for label, call in race.peers.items() if call}
    results = {label: np.asarray(call()) for label, call in sides.items()}
    ours = results["fatsimd"]
    for label, result in results.items():
        if result.shape != ours.shape or not abs(result - ours).max() <= 1e-3 * abs(ours).max():
            raise Error(f"{race.name} of {race.shape}: {label} and fatsimd do not give the same result")
    samples: dict[str, list[float]] = {label: [] for label in ("fatsimd", *race.peers)}
    for _ in range(repetitions):
        time.sleep(SPIN_SECONDS if threads > 1 else 0)
        for label, call in sides.items():
            samples[label].append(median_seconds(call, _TURN * seconds))
    row = {"name": race.name, "shape": race.shape, "threads": threads, "seconds": samples.pop("fatsimd")}
    return row | {"peers": samples}


def median_seconds(call: "Call", seconds: float) -> float:
    """The median of the calls that fit."""
    taken: list[float] = []
    while not taken or sum(taken) < seconds:
        start = time.perf_counter()
        call()
        taken.append(time.perf_counter() - start)
    return percentile(taken, 50)


def _main(threads: int, repetitions: int, seconds: float, shrink: int) -> None:
    from fatsimd.devtools.bench.races import races

    print(json.dumps([run_race(race, threads, repetitions, seconds) for race in races(threads, shrink)]))


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
