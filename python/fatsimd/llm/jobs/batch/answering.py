"""Answers requests in this process, in their order."""

from collections import deque
from collections.abc import Iterable, Iterator

from fatsimd._errors import Error, FileError, OutOfMemoryError, UnsupportedError
from fatsimd.core.machine import available_memory
from fatsimd.llm.generate.engine import Engine
from fatsimd.llm.generate.prompts import chat_prompt
from fatsimd.llm.generate.sequence import Sequence
from fatsimd.llm.jobs.batch.records import Job, Lines, answer_lines, error_lines
from fatsimd.llm.jobs.batch.requests import Request

_AHEAD = 64  # answers for each slot that may wait for an earlier one
_KEPT = 4  # finished sequences, for their prefixes
# These are the machine's or the model's fault, so they end the run and leave no record.
_NOT_THE_REQUESTS = (OutOfMemoryError, UnsupportedError, FileError)


def answer_all(engine: Engine, job: Job, requests: Iterable[Request]) -> Iterator[Lines]:
    scheduler = engine.scheduler(job.slots, _KEPT, (available_memory() or 0) * 3 // 4)
    rest, order = iter(requests), deque[int]()
    running: dict[Sequence, Request] = {}
    over: dict[int, Lines | Error] = {}

    def failure(request: Request, error: Error) -> Lines | Error:
        if isinstance(error, _NOT_THE_REQUESTS):
            return type(error)(f"the request of line {request.line} stopped the job: {error}")
        return error_lines(request, job, error, engine)

    while True:
        while len(running) < job.slots and len(order) < _AHEAD * job.slots and (request := next(rest, None)):
            order.append(request.index)
            try:
                answer = _answer(engine, job, request)
            except Error as error:
                over[request.index] = failure(request, error)
            else:
                running[answer] = request
                scheduler.add(answer)
        if not order:
            return
        for answer in scheduler.step() if running else ():
            if answer.is_finished:
                request = running.pop(answer)
                over[request.index] = (
                    failure(request, answer.error)
                    if answer.error
                    else answer_lines(request, job, answer.result(), answer.prompt.ids)
                )
        while order and order[0] in over:
            if isinstance(lines := over.pop(order.popleft()), Error):
                raise lines
            yield lines


def _answer(engine: Engine, job: Job, request: Request) -> Sequence:
    if request.prompt is not None:
        return engine.sequence(request.prompt, request.options)
    prompt = chat_prompt(engine.tokenizer, request.messages or [], date=job.date, variables=request.variables)
    return engine.sequence(prompt, request.options)
