"""The build to judge. It runs only in child processes, so that a crash is a verdict like any other."""

import functools
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from fatsimd._errors import Error
from fatsimd.devtools.bench.report import Record

_TIMEOUT = 1800  # seconds, for one child
_WINDOWS_CRASHES = {0xC000001D: "an illegal instruction", 0xC0000005: "an access violation"}
Status = Literal["passed", "waived", "failed", "unjudged"]

CANNOT_JUDGE = 125  # the exit status with which `git bisect run` skips a commit


class Verdict(NamedTuple):
    """A gate passes by returning, and otherwise raises one of the two errors below."""

    status: Status
    detail: str


class Failed(Error):
    """The evidence is against the build."""


class Unjudged(Error):
    """There is no evidence, which keeps the gate closed too."""


def require(condition: object, failure: str) -> None:
    if not condition:
        raise Failed(failure)


@dataclass(frozen=True)
class Candidate:
    model: str | None
    quant: str | None
    scratch: Path  # the children's caches, so that no gate touches the user's

    @functools.cached_property
    def info(self) -> Record:
        return self.command("info")

    def command(self, *words: str, under: Sequence[str] = (), **variables: str) -> Record:
        """What `fatsimd WORDS --json` prints. The variable ISA sets FATSIMD_ISA, and so on."""
        what = " ".join([*under, "fatsimd", words[0]])
        return self._run_json(what, ["fatsimd", *words, "--json"], under, variables)

    @functools.cache  # noqa: B019 - a process has one candidate
    def probe(self, task: str = "observe", **variables: str) -> Record:
        """What a function of probe.py returns. Each task runs once for each set of variables."""
        words = ["fatsimd.devtools.gate.probe", task, json.dumps([self.model, self.quant])]
        return self._run_json("the model", words, (), variables)

    def environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Without the user's own FATSIMD_ variables."""
        kept = {name: value for name, value in os.environ.items() if not name.startswith("FATSIMD_")}
        chosen = {"CACHE": str(self.scratch), **variables}
        return kept | {f"FATSIMD_{name}": value for name, value in chosen.items()}

    def _run_json(
        self, what: str, words: list[str], under: Sequence[str], variables: Mapping[str, str]
    ) -> Record:
        what += "".join(f" with FATSIMD_{name}={value[:60]}" for name, value in variables.items())
        done = run(what, [*under, sys.executable, "-m", *words], self.environment(variables))
        try:
            result: Record = json.loads(done.stdout)
        except ValueError:
            last_line = "".join(done.stderr.strip().splitlines()[-1:]).removeprefix("fatsimd: ")
            # A probe exits with CANNOT_JUDGE if it has no model. Any later error counts against the build.
            error = Failed if words[0] != "fatsimd" and done.returncode != CANNOT_JUDGE else Unjudged
            raise error(f"{what} gave no result: {last_line or f'status {done.returncode}'}") from None
        return result


def run(
    what: str, command: Sequence[str], environment: Mapping[str, str], folder: Path | None = None
) -> "subprocess.CompletedProcess[str]":
    """Raises if the process crashed, or was stopped."""
    try:
        done = subprocess.run(
            command,
            env=environment,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise Unjudged(f"{what} did not end within {_TIMEOUT} s") from None
    if done.returncode in _WINDOWS_CRASHES:
        raise Failed(f"{what} died of {_WINDOWS_CRASHES[done.returncode]}")
    if done.returncode < 0:
        name = next((each.name for each in signal.Signals if each == -done.returncode), "a signal")
        if name in ("SIGILL", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGABRT", "SIGTRAP"):
            raise Failed(f"{what} died of {name}")
        raise Unjudged(f"{what} was stopped by {name}")
    return done
