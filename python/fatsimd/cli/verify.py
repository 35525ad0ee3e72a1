import argparse
import sys

from fatsimd.cli.common import print_json, progress_bar
from fatsimd.devtools.verify import CASES, verify


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="every kernel's result and digest")
    parser.add_argument("--seed", metavar="S", type=int, default=0)
    parser.add_argument(
        "--cases", metavar="N", type=int, default=CASES, help=f"for each kernel (default: {CASES})"
    )


def run(arguments: argparse.Namespace) -> int:
    with progress_bar("Verifying") as progress:
        report = verify(arguments.seed, arguments.cases, progress)
    if arguments.json:
        print_json(report)
        return not report["ok"]
    cells = {(kernel["operation"], kernel["isa"]): kernel["status"] for kernel in report["kernels"]}
    operations, sets = (list(dict.fromkeys(column)) for column in zip(*cells, strict=True))
    words = {"passed": "ok", "failed": "FAILED", "skipped": "not run", None: "-"}
    print(f"{'':<20}" + "".join(f"{isa:<12}" for isa in sets).rstrip())
    for operation in operations:
        print(
            f"{operation:<20}" + "".join(f"{words[cells.get((operation, isa))]:<12}" for isa in sets).rstrip()
        )
    print(
        f"\n{report['passed']} kernels passed, {report['failed']} failed, {report['skipped']} cannot run here"
    )
    if report["ok"]:
        print(
            f"digest {report['digest']}, the same on every machine for this version, seed and number of cases"
        )
    for kernel in report["kernels"]:
        if kernel["status"] == "failed":
            print(f"fatsimd: {kernel['reason']}", file=sys.stderr)
    return not report["ok"]
