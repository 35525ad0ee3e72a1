"""The section `serve`."""

from collections import defaultdict
from collections.abc import Iterator

from fatsimd.devtools.bench.markdown import (
    ratio_cell,
    samples_cell,
    table,
)
from fatsimd.devtools.bench.report import Record, paired_ratio


def summarize(row: Record) -> Record:
    """For each server: its eight streams against its one, and fatsimd against it."""
    ours, found = row["sides"]["fatsimd"], defaultdict[str, Record](dict)
    for label, server in row["sides"].items():
        for name in "generation", "end_to_end":
            ratios = found[label][name] = {"gain": paired_ratio(server["8"][name], server["1"][name])}
            if server is not ours:
                ratios |= {
                    count: paired_ratio(ours[count][name], server[count][name]) for count in ("1", "8")
                }
    return dict(found)


def tables(report: Record) -> Iterator[str]:
    speeds, answers = [], []
    for row, ratios in zip(report["serving"], report["summary"]["serving"], strict=True):
        for label, server in row["sides"].items():
            where = [row["model"], row["threads"], " ".join([label, *server.get("flags", ())])]
            for name, title in ("generation", "Generation"), ("end_to_end", "End to end"):
                rates = [samples_cell(server[streams][name]) for streams in ("1", "8")]
                found = [ratio_cell(ratios[label][name].get(key)) for key in ("gain", "1", "8")]
                speeds.append([*where, f"{title}, {row['generation_tokens']} tokens", *rates, *found])
            prompts = f"{min(server['prompt_tokens'])}-{max(server['prompt_tokens'])}"
            rerun = f"{max(server['1']['uncached'] + server['8']['uncached']):.0f}"
            answers.append([*where, prompts, rerun, server["changed_together"], server["changed_cached"]])
    where = ["Model", "Threads", "Server"]
    text = (
        "Generated tokens per second of all streams together, from the first request to the last byte. "
        "End to end the prompts are new; for generation they are in the server's cache."
    )
    header = [*where, "Test", "1 stream", "8 streams", "8 over 1", "fatsimd over it, 1", "fatsimd over it, 8"]
    yield from table("Serving over HTTP", text, header, speeds)
    text = "How many of 8 greedy answers differ from the answer to the same request alone."
    header = [*where, "Prompt tokens", "Run again if cached", "Together", "Together and cached"]
    yield from table("Answers that changed", text, header, answers)
