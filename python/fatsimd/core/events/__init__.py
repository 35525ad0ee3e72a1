"""One stream of events: what was tuned, vectorized, given up or found slower.

Each receiver has a bounded queue and a thread of its own, so a slow or dead one only loses its own oldest
events, and never stalls the work.
"""

import atexit
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from fatsimd._errors import ArgumentError, Error
from fatsimd.core.events.event import Event, Kind

_QUEUE_LENGTH = 1000  # events, for each receiver
_SECONDS_AT_EXIT = 2.0


class Subscription:
    """Closing it, or leaving its `with`, ends it. `dropped` and `failed` count the events that it lost."""

    def __init__(self, receiver: Callable[[Event], object]) -> None:
        self.dropped = self.failed = 0
        self._receiver = receiver
        self._reset()

    def __enter__(self) -> "Subscription":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def flush(self, timeout: float = 5.0) -> bool:
        """Waits until it has been given all events so far. Returns whether that was in time."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._busy, timeout)

    def close(self, timeout: float = 5.0) -> None:
        _subscriptions.pop(self, None)
        self.flush(timeout)
        self._queue.clear()

    def _reset(self) -> None:
        self._queue: deque[Event] = deque(maxlen=_QUEUE_LENGTH)
        self._changed, self._busy = threading.Condition(), False

    def _enqueue(self, event: Event) -> None:
        with self._changed:
            self.dropped += len(self._queue) == _QUEUE_LENGTH
            self._queue.append(event)
            if not self._busy:
                try:
                    threading.Thread(target=self._deliver, name="fatsimd-events", daemon=True).start()
                except RuntimeError:  # no thread can start now; the next event tries again
                    return
                self._busy = True

    def _deliver(self) -> None:
        while event := self._next():
            try:
                self._receiver(event)
            except BaseException as error:
                self.failed += 1
                if self is not _logging:
                    _log(Event("fallback", f"a receiver of events failed: {error!r:.200}", time.time(), {}))

    def _next(self) -> Event | None:
        with self._changed:
            try:
                return self._queue.popleft()
            except IndexError:
                self._busy = False
                self._changed.notify_all()
                return None


def subscribe(receiver: Callable[[Event], object]) -> Subscription:
    """Calls `receiver` with each later event, in order, on another thread."""
    if not callable(receiver):
        raise ArgumentError(f"the receiver is {receiver!r:.60}; give a function that takes an event")
    _subscriptions[subscription := Subscription(receiver)] = None
    return subscription


def emit(kind: Kind, message: str, **details: Any) -> None:
    event = Event(kind, message, time.time(), details)
    _recent.append(event)
    if _unread_variables:
        _subscribe_from_environment()
    if "logging" in sys.modules:  # otherwise nobody has configured it, and importing it takes a while
        _logging._enqueue(event)
    for subscription in list(_subscriptions):
        subscription._enqueue(event)


def recent() -> list[Event]:
    return list(_recent)


def _log(event: Event) -> None:
    import logging

    logger = logging.getLogger("fatsimd")
    if logger.hasHandlers():  # without a handler, Python's last resort would print it to stderr
        level = logging.WARNING if event.kind in ("fallback", "regression") else logging.INFO
        logger.log(level, "%s: %s", event.kind, event.message, extra={"event": event})


def _subscribe_from_environment() -> None:
    """Runs at the first event. A receiver that cannot be set up gives a warning, and the work goes on."""
    import warnings

    for variable in list(_unread_variables):
        if (maker := _unread_variables.pop(variable, None)) and (value := os.environ.get(variable)):
            from fatsimd.core.events import receivers

            try:
                subscribe(getattr(receivers, maker)(value))
            except Error as error:
                warnings.warn(f"{variable} is ignored: {error}", stacklevel=4)


def _flush_all() -> None:
    deadline = time.monotonic() + _SECONDS_AT_EXIT
    for subscription in (_logging, *_subscriptions):
        subscription.flush(max(deadline - time.monotonic(), 0))


def _reset_after_fork() -> None:
    """The child has none of the delivering threads, and the queued events are its parent's to deliver."""
    for subscription in (_logging, *_subscriptions):
        subscription._reset()


_subscriptions: dict[Subscription, None] = {}  # an ordered set
_recent: deque[Event] = deque(maxlen=200)
_logging = Subscription(_log)
# The variables that have not been read yet, each with the function of `receivers` that takes its value.
_unread_variables = {"FATSIMD_AUDIT_LOG": "audit_log", "FATSIMD_WEBHOOK": "webhook"}
atexit.register(_flush_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
