"""The kernels' speeds as Markdown."""

from collections.abc import Iterator

from fatsimd.devtools.bench import limits
from fatsimd.devtools.bench.markdown import missing_figures, samples_cell, table
from fatsimd.devtools.bench.report import Record


def kernel_tables(report: Record) -> Iterator[str]:
    groups = {
        "decode": "One token. Products stream their weights from memory; attention stays in the cache.",
        "prefill": "A batch of tokens, without quantizing its activations, which is an auxiliary operation.",
        "auxiliary": "Bytes read and written, within the cache.",
        "packing, cold": "Stored bytes, packed into memory that the system must first provide.",
        "packing, warm": "Stored bytes, packed again into the same memory.",
    }
    measured = [row for row in report["kernels"] if row["per_second"]]
    for group, text in groups.items():
        rows = (
            [
                *(row[key] for key in ("kernel", "threads", "shape")),
                f"{samples_cell(row['per_second']['samples'], 1e9)} G{row['unit']}/s",
                "-" if row["share"] is None else f"{row['share']:.1%} of {limits.LABELS[row['limit']]}",
            ]
            for row in measured
            if row["group"] == group
        )
        yield from table(f"Kernels: {group}", text, ["Kernel", "Threads", "Shape", "Speed", "Share"], rows)
    yield from missing_figures(
        (row["kernel"], row["per_second_reason"]) for row in report["kernels"] if not row["per_second"]
    )
