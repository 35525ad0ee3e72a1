"""Runs a checked input to its end, from wherever an earlier run stopped."""

import contextlib
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from fatsimd._errors import UnsupportedError
from fatsimd.llm.generate.engine import Engine
from fatsimd.llm.jobs.batch.inputs import Input
from fatsimd.llm.jobs.batch.journal import open_journal
from fatsimd.llm.jobs.batch.local import answer_all
from fatsimd.llm.jobs.batch.records import JobConfig, describe_model
from fatsimd.llm.jobs.batch.recovery import Progress, resume, with_date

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
) -> Progress:
    """`report` is told how many records the output has: once it is resumed, and after each."""
    if not engine.tokenizer.template and (chat := next((each for each in requests if each.messages), None)):
        raise UnsupportedError(
            f"{requests.name}: line {chat.line}: is a chat, but the model has no chat template; "
            'give a "prompt" without --chat, or use the model\'s instruct version'
        )
    # If the template never asks for the date, the records leave it out, or they would differ by the day.
    is_dated = "strftime_now" in (engine.tokenizer.template or "")
    job = JobConfig(describe_model(engine), date if is_dated else None, receipts_path is not None, slots)
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(open_journal(output_path))
        receipts = stack.enter_context(open_journal(receipts_path)) if receipts_path else None
        if is_dated and not date:
            job = with_date(job, output, receipts)
        progress = resume(job, requests, output, receipts)
        report(progress.done)
        rest, count = islice(requests, progress.done, None), requests.count - progress.done
        if cluster and count:
            answers = cluster.answer_all(engine, job, rest, count)
        else:
            answers = answer_all(engine, job, rest)
        for answer in answers:
            if receipts and answer.receipt:
                receipts.append(answer.receipt)
            output.append(answer.record)
            progress.add(answer.error)
            report(progress.done)
        for journal in filter(None, (receipts, output)):
            journal.sync()
    return progress
