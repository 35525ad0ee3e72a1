"""The one thread that runs the model, and how answers pass between it and the event loop."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple

from fatsimd._errors import StoppedError
from fatsimd.llm.generate.scheduler import Scheduler
from fatsimd.llm.generate.sequence import Delta, Sequence
from fatsimd.server.errors import explain

# Waking the event loop takes a core and the GIL from the model, so quick tokens travel together.
_SECONDS_PER_DELIVERY = 0.025


class Update(NamedTuple):
    choice: int
    piece: Delta
    is_last: bool


class Job:
    """A request's answers. They are the engine's until their last update.

    The engine never waits for a reader. Unread updates are no more than the tokens that the answers hold.
    """

    def __init__(self, answers: list[Sequence], streams: bool) -> None:
        self.answers, self.streams = answers, streams
        self.first_token: float | None = None  # on the monotonic clock
        self.unfinished = len(answers)
        self._updates: list[Update] = []
        self._arrived = asyncio.Event()

    async def updates(self) -> list[Update]:
        await self._arrived.wait()
        self._arrived.clear()
        updates, self._updates = self._updates, []
        for update in updates:
            if update.is_last and (error := self.answers[update.choice].error):
                raise error
            self.unfinished -= update.is_last
        return updates

    def deliver(self, update: Update) -> None:
        self._updates.append(update)
        self._arrived.set()


class Engine:
    def __init__(self, new_scheduler: Callable[[], Scheduler]) -> None:
        self.scheduler = new_scheduler()  # other threads only read its sizes
        self._new_scheduler = new_scheduler
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._owners: dict[Sequence, tuple[Job, int]] = {}
        self._outbox: list[tuple[Job, Update]] = []
        self._due = 0.0  # when the outbox is next delivered
        self._thread = threading.Thread(target=self._run, name="fatsimd engine", daemon=True)

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        self._orders.put(None)
        self._thread.join()

    def submit(self, job: Job) -> None:
        self._orders.put(lambda: self._add(job))

    def cancel(self, job: Job) -> None:
        """Its slots are free for the next batch."""
        self._orders.put(lambda: self._remove(job))

    def change_kernels(self, change: Callable[[], None], distrust: bool) -> None:
        """Returns once the change has been made, between two batches. Not for the event loop's thread."""
        done: Future[None] = Future()

        def order() -> None:
            try:
                change()
                if distrust:
                    self.scheduler.reset_cache()
            except Exception as error:
                done.set_exception(error)
            else:
                done.set_result(None)

        self._orders.put(order)
        while not wait([done], 1).done:
            if not self.is_alive:
                raise StoppedError("the model's thread has ended; restart the server")
        done.result()

    def _run(self) -> None:
        while True:
            try:
                while not self._owners or not self._orders.empty():
                    if (order := self._orders.get()) is None:
                        return
                    order()
                    del order  # an idle server holds no request
                self._step()
            except Exception as error:
                self._recover(error)
            if self._outbox and (time.monotonic() >= self._due or not self._owners):
                self._loop.call_soon_threadsafe(_deliver, self._outbox)
                self._outbox, self._due = [], time.monotonic() + _SECONDS_PER_DELIVERY

    def _add(self, job: Job) -> None:
        for choice, answer in enumerate(job.answers):
            self._owners[answer] = job, choice
            self.scheduler.add(answer)

    def _remove(self, job: Job) -> None:
        for answer in job.answers:
            if self._owners.pop(answer, None):
                self.scheduler.remove(answer)

    def _step(self) -> None:
        for answer in self.scheduler.step():
            job, choice = self._owners[answer]
            if job.first_token is None and answer.generated:
                job.first_token, self._due = time.monotonic(), 0
            if answer.is_finished:
                self._finish(answer, answer.next_delta())
            elif job.streams and any(piece := answer.next_delta()):
                self._outbox.append((job, Update(choice, piece, False)))

    def _finish(self, answer: Sequence, piece: Delta) -> None:
        job, choice = self._owners.pop(answer)
        self._outbox.append((job, Update(choice, piece, True)))
        self._due = 0

    def _recover(self, error: Exception) -> None:
        """Fails the answers of the batch, or all if there was none. The cache is no longer trusted."""
        failure = explain(error)
        spared = dict.fromkeys(self.scheduler.waiting if self.scheduler.running else ())
        for answer in [answer for answer in self._owners if answer not in spared]:
            answer.error = failure
            self._finish(answer, Delta("", []))
        try:
            self.scheduler = self._new_scheduler()
        except MemoryError:
            self.scheduler.clear()
        for answer in spared:
            self.scheduler.add(answer)


def _deliver(outbox: list[tuple[Job, Update]]) -> None:
    for job, update in outbox:
        job.deliver(update)
