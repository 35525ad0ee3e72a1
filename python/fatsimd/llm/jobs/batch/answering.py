"""Answers requests in this process, in their order."""

from collections import deque
from collections.abc import Iterable, Iterator

from fatsimd._errors import Error, FileError, OutOfMemoryError, UnsupportedError
from fatsimd.core.machine import available_memory
from fatsimd.llm.generate.sequence import Answer
from fatsimd.llm.jobs.batch.records import Job, Lines, answer_lines, error_lines
from fatsimd.llm.jobs.batch.requests import Request
from fatsimd.llm.model import Model

_AHEAD = 64  # answers for each slot that may wait for an earlier one
_KEPT = 4  # finished sequences, for their prefixes
# These are the machine's or the model's fault, so they end the run and leave no record.
_NOT_THE_REQUESTS = (OutOfMemoryError, UnsupportedError, FileError)


def answer_all(model: Model, job: Job, requests: Iterable[Request]) -> Iterator[Lines]:
    batcher = model._batcher(job.slots, _KEPT, (available_memory() or 0) * 3 // 4)
    rest, order = iter(requests), deque[int]()
    running: dict[Answer, Request] = {}
    over: dict[int, Lines | Error] = {}

    def failure(request: Request, error: Error) -> Lines | Error:
        if isinstance(error, _NOT_THE_REQUESTS):
            return type(error)(f"the request of line {request.line} stopped the job: {error}")
        return error_lines(request, job, error, model)

    while True:
        while len(running) < job.slots and len(order) < _AHEAD * job.slots and (request := next(rest, None)):
            order.append(request.index)
            try:
                answer = _answer(model, job, request)
            except Error as error:
                over[request.index] = failure(request, error)
            else:
                running[answer] = request
                batcher.add(answer)
        if not order:
            return
        for answer in batcher.step() if running else ():
            if answer.is_over:
                request = running.pop(answer)
                over[request.index] = (
                    failure(request, answer.error)
                    if answer.error
                    else answer_lines(request, job, answer.result(), answer.request.prompt.ids)
                )
        while order and order[0] in over:
            if isinstance(lines := over.pop(order.popleft()), Error):
                raise lines
            yield lines


def _answer(model: Model, job: Job, request: Request) -> Answer:
    if request.prompt is not None:
        return model._answer(request.prompt, request.options)
    prompt = model.chat_prompt(request.messages or [], date=job.date, variables=request.variables)
    return model._answer(prompt, request.options)
