#!/usr/bin/env python3
"""Runs built wheels on emulated CPUs and other systems, from x86-64 Linux.

See docs/internals/wheels.md.
"""

import argparse
import os
import platform
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from emulated import running
from emulated.commands import Failure, Lacking
from emulated.judging import faults
from emulated.targets import NATIVE, OTHERS, Target


def smoke(targets: list[Target], folders: running.Folders, jobs: int) -> Counter[str]:
    """Prints a line for each target as it ends, and counts the verdicts."""

    def run_natively() -> dict[str, Any]:
        running.write_model(folders)
        return running.run(NATIVE, folders)

    def reference() -> dict[str, Any]:
        try:
            return native.result()
        except Failure:
            raise Failure(f"there is nothing to compare with, since {NATIVE.name} failed") from None

    def attempt(target: Target) -> str:
        try:
            expected = native.result() if target is NATIVE else reference()
            start = time.monotonic()
            report = expected if target is NATIVE else running.run(target, folders)
            if found := list(faults(target, report, expected)):
                raise Failure("\n".join(found))
            logits = f", logits {report['model']['logits']}" if "model" in report else ""
            verdict, detail = "ok", f"{report['isa']}, {len(report['kernels'])} kernels{logits}"
            if target is not NATIVE:
                detail += f", {time.monotonic() - start:.0f} s"
        except Lacking as lack:
            required = os.environ.get("CI") == "true" and not target.optional
            verdict, detail = "FAILED" if required else "skipped", str(lack)
        except Failure as failure:
            verdict, detail = "FAILED", str(failure).replace("\n", "\n" + " " * 8)
        print(f"{verdict:<8}{target.name:<36}{detail}\n", end="", flush=True)
        return verdict

    with ThreadPoolExecutor(jobs) as pool:
        native = pool.submit(run_natively)
        return Counter(pool.map(attempt, [NATIVE, *targets]))


def main() -> int:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        sys.exit("smoke.py runs on x86-64 Linux. Elsewhere, install the wheel and run `fatsimd verify`.")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", metavar="DIR", type=Path, help="what tools/build_wheels.py wrote")
    parser.add_argument(
        "--only", metavar="TEXT", action="append", help="the native run, and targets with this in their name"
    )
    parser.add_argument(
        "--cache", metavar="DIR", type=Path, default=running.ROOT / "build/smoke", help="for the Pythons"
    )
    parser.add_argument("--jobs", metavar="N", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    if not arguments.wheels.is_dir():
        parser.error(f"{arguments.wheels} is not a folder")
    for text in arguments.only or []:
        if not any(text in target.name for target in (NATIVE, *OTHERS)):
            parser.error(f"no target has {text} in its name: {' '.join(target.name for target in OTHERS)}")
    targets = [target for target in OTHERS if any(text in target.name for text in arguments.only or [""])]

    start = time.monotonic()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="fatsimd smöke 日本 ") as work:
        folders = running.Folders(arguments.wheels, arguments.cache.resolve(), Path(work))
        counts = smoke(targets, folders, max(arguments.jobs, 1))
    summary = f"{counts['ok']} passed, {counts['FAILED']} failed, {counts['skipped']} skipped"
    print(f"\n{summary}, in {time.monotonic() - start:.0f} s")
    return 1 if counts["FAILED"] or not counts["ok"] else 0


if __name__ == "__main__":
    sys.exit(main())
