"""Runs a checked input to its end, from wherever an earlier run stopped."""

import contextlib
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from fatsimd._errors import UnsupportedError
from fatsimd.llm.generate.engine import Engine
from fatsimd.llm.jobs.batch.answering import answer_all
from fatsimd.llm.jobs.batch.inputs import Input
from fatsimd.llm.jobs.batch.journal import open_journal
from fatsimd.llm.jobs.batch.records import Job, Lines, describe_model
from fatsimd.llm.jobs.batch.resuming import Tally, resume, with_date

if TYPE_CHECKING:
    from fatsimd.llm.jobs.batch.cluster import Cluster


def run_job(
    engine: Engine,
    requests: Input,
    output_path: Path,
    receipts_path: Path | None,
    date: str | None,
    slots: int,
    cluster: "Cluster | None",
    report: Callable[[int], None],
) -> Tally:
    """`report` is told how many records the output has: once it is resumed, and after each."""
    if not engine.tokenizer.template and (chat := next((each for each in requests if each.messages), None)):
        raise UnsupportedError(
            f"{requests.name}: line {chat.line}: is a chat, but the model has no chat template; "
            'give a "prompt" without --chat, or use the model\'s instruct version'
        )
    # A date that no prompt can hold stays out of the records, or they would differ from day to day.
    is_dated = "strftime_now" in (engine.tokenizer.template or "")
    job = Job(describe_model(engine), date if is_dated else None, receipts_path is not None, slots)
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(open_journal(output_path))
        receipts = stack.enter_context(open_journal(receipts_path)) if receipts_path else None
        if is_dated and not date:
            job = with_date(job, output, receipts)
        tally = resume(job, requests, output, receipts)
        report(tally.done)
        rest, count = islice(requests, tally.done, None), requests.count - tally.done
        answers: Iterator[Lines] = (
            cluster.answer_all(engine, job, rest, count)
            if cluster and count
            else answer_all(engine, job, rest)
        )
        for lines in answers:
            if receipts and lines.receipt:
                receipts.append(lines.receipt)
            output.append(lines.record)
            tally.add(lines.error)
            report(tally.done)
        for journal in filter(None, (receipts, output)):
            journal.sync()
    return tally
