"""The receipts of the latest requests, in bounded memory."""

import threading
from collections import OrderedDict

from fatsimd.server.http.config import MEBIBYTE

_MOST_BYTES = 8 * MEBIBYTE


class ReceiptStore:
    """Each is kept as JSON, so that its request can be freed. Safe to share between threads."""

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[str, str], bytes] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def keep(self, id: str, choice: int, receipt: bytes) -> None:
        with self._lock:
            while self._kept and self._bytes + len(receipt) > _MOST_BYTES:
                self._bytes -= len(self._kept.popitem(last=False)[1])
            self._kept[id, str(choice)] = receipt
            self._bytes += len(receipt)

    def find(self, id: str, choice: str) -> bytes | None:
        with self._lock:
            return self._kept.get((id, choice))
