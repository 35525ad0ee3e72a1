"""Memory safety: the C tests under sanitizers, in a checkout of the very commit that is installed."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from fatsimd.devtools.gate import state
from fatsimd.devtools.gate.candidate import Candidate, Failed, Unjudged, run

TESTS = "tests/libsimd/test_c_programs.py"
# Other tests may be skipped on some CPUs. Without these, no sanitizer has seen the kernels or the pool.
_ESSENTIAL = ("asan-test_verify", "tsan-test_pool")


def memory(candidate: Candidate, source: Path, folder: Path) -> str:
    commit = candidate.info["build"]["commit"]
    if not commit or commit.endswith("-dirty"):
        raise Unjudged(
            f"the library was built from {'modified' if commit else 'unknown'} sources, so no test can be "
            "tied to it; commit, and install it again"
        )
    name = f"sanitizers/{commit}-{candidate.info['cpu']['architecture']}-{candidate.info['isa']['resolved']}"
    if (record := state.read(folder, name)) and record.get("commit") == commit and record.get("passed"):
        return f"{record['passed']} sanitizer tests passed for {commit[:12]} on {record.get('date')}"
    if not (source / TESTS).exists():
        raise Unjudged(f"no sanitizer run is recorded for {commit[:12]}; give its checkout with --source")
    _require_commit(source, commit)
    passed = _run_tests(candidate, source)
    _require_commit(source, commit)  # again, since the tests take minutes
    state.write(folder, name, {"commit": commit, "passed": passed, "date": state.today().isoformat()})
    return f"{passed} tests passed under AddressSanitizer, UndefinedBehaviorSanitizer and ThreadSanitizer"


def _require_commit(source: Path, commit: str) -> None:
    command = ["git", "-C", str(source), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    found = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    if found != commit:
        where = f"at {found[:12]}{' and modified' * found.endswith('-dirty')}" if found else "no git checkout"
        raise Unjudged(f"{source} is {where}, but the library was built from {commit[:12]}")


def _run_tests(candidate: Candidate, source: Path) -> int:
    results = candidate.scratch / "sanitizers.xml"
    command = [sys.executable, "-m", "pytest", TESTS, "-m", "slow", f"--junitxml={results}"]
    environment = candidate.environment({})
    for name in ("PYTEST_ADDOPTS", "ASAN_OPTIONS", "UBSAN_OPTIONS", "TSAN_OPTIONS", "LSAN_OPTIONS"):
        environment.pop(name, None)  # they could deselect a test, or silence a finding
    done = run("pytest", command, environment, source)
    if not results.exists():
        raise Unjudged(f"pytest did not run ({done.stderr.strip()[-120:]}); install fatsimd[test]")
    passed, failed, troubles = [], [], []
    for case in ElementTree.parse(results).iter("testcase"):
        name = case.get("name", "").partition("[")[2].rstrip("]")
        outcome = next((each for each in case if each.tag in ("failure", "error", "skipped")), None)
        if outcome is None:
            passed.append(name)
        elif outcome.tag == "failure" and not outcome.get("message", "").startswith("Failed:"):
            failed.append(name)
        elif outcome.tag != "skipped" or name in _ESSENTIAL:  # pytest.fail is how a build fails
            troubles.append(outcome.get("message", "").partition("\n")[0])
    if failed:
        raise Failed(f"{', '.join(failed)} failed; see `pytest {TESTS} -m slow`")
    if troubles or done.returncode or not set(_ESSENTIAL) <= set(passed):
        cause = troubles[0][:200] if troubles else f"{' and '.join(_ESSENTIAL)} must be among them"
        raise Unjudged(f"the sanitizer tests did not all run: {cause}")
    return len(passed)
