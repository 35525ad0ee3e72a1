"""The section `startup`."""

from collections.abc import Iterator

from fatsimd.devtools.bench.markdown import (
    missing_figures,
    samples_cell,
    table,
)
from fatsimd.devtools.bench.report import Record


def tables(report: Record) -> Iterator[str]:
    rows, missing = [], []
    for row in report["startup"]:
        ours = {"fatsimd": row, "fatsimd --cache-packed": {"warm": row["packed"]}}
        for label, result in {**ours, **row["peers"], "Python alone": {"warm": row["python"]}}.items():
            rows.append([row["model"], row["threads"], label])
            for state in "warm", "cold":
                rows[-1].append(samples_cell(result.get(state), 1e-3))
                if reason := result.get(f"{state}_reason"):
                    missing.append((f"{label} {state}", reason))
    text = "Milliseconds, with a prompt of one word. "
    text += "Cold is with the model's files dropped from the page cache."
    yield from table(
        "Process start to first token", text, ["Model", "Threads", "Program", "Warm", "Cold"], rows
    )
    yield from missing_figures(missing)
