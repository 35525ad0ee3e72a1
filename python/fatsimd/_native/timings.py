"""The array in which a run records the calls and the time of each operation of its plan."""

import struct
from collections.abc import Iterator, Mapping
from ctypes import c_uint64

from fatsimd._native.library import TimingStruct

_NUMBERS = struct.Struct("4QP")


class Timings:
    def __init__(self, operations: int, experts: Mapping[int, int]) -> None:
        """`experts` has the number of experts of each operation whose picks are to be counted."""
        self.structs = (TimingStruct * operations)()
        self.picks = {index: (c_uint64 * count)() for index, count in experts.items()}
        for index, counts in self.picks.items():
            self.structs[index].picks = counts

    def copy(self) -> bytes:
        """A quick snapshot, which `read` can decode later."""
        return bytes(self.structs)

    @staticmethod
    def read(copy: bytes) -> Iterator[tuple[int, int, int, int]]:
        """Each operation's calls and nanoseconds, and the start and end of its latest call."""
        return (numbers[:4] for numbers in _NUMBERS.iter_unpack(copy))
