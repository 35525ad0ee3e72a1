"""The kernels' source, and the constants that it shares with the host."""

import enum
import functools
from pathlib import Path

import numpy as np

from fatsimd.gpu.device import Device, Kernel
from fatsimd.gpu.errors import NoDeviceError

# A line is a row of A or a column of B, and its terms are its elements.
TILE = 16  # the lines of a work-group. Blocks are padded to it, which cuBLAS's tensor cores need too
RUN = 8  # the terms that a work-item loads at once
SPAN = TILE * RUN  # the terms of a line that a work-group loads at once. Chunks are padded to it
GROUP = TILE * TILE  # the size of a work-group
LANES = 32  # the same for the kernel `redo`
NORM_BITS = 15
PIECE_BITS, PIECES = 19, 5  # of a scaled integer, which has at most 88 bits
LIMBS = 7  # of 32 bits, for the moduli's product
SHARE_BITS = 30

LONGEST_CHUNK = 1 << 15  # its sums stay below 2^30 with int8, and below 2^24 with fp8
MOST_TERMS = 1 << 22

LINE = np.dtype([("squares", "u8"), ("lost", "i4"), ("unit", "i4"), ("width", "i4"), ("kind", "i4")])


class Mode(enum.IntEnum):
    ROUNDED = 0
    FP64 = 1
    DOUBLE_DOUBLE = 2
    SINGLE = 3
    INTEGERS = 4


class Type(enum.IntEnum):
    """The bits of an operand's type."""

    BYTES = 15  # of a real number, or of one part of a complex one
    FLOATING = 1 << 4
    SIGNED = 1 << 5
    AS_DOUBLES = 1 << 6  # integers are first rounded, as NumPy does in a product with floats
    COMPLEX = 1 << 7
    IN_PAIRS = 1 << 8  # the product is complex
    IS_B = 1 << 9
    ROTATED = 1 << 10  # B in a complex product: each column is two lines, for the real and imaginary result
    ACROSS = 1 << 11  # in memory, neighbouring lines lie closer together than neighbouring terms


@functools.cache
def source(api: str) -> str:
    shared = ("TILE", "RUN", "SPAN", "LANES", "NORM_BITS", "PIECE_BITS", "PIECES", "LIMBS", "SHARE_BITS")
    constants = {name: globals()[name] for name in shared} | {**Mode.__members__, **Type.__members__}
    files = ["numbers.h", "decompose.h", "rebuild.h", "redo.h", *(["products.h"] if api == "opencl" else [])]
    head = f"enum {{ {', '.join(f'{name} = {value:d}' for name, value in constants.items())} }};\n"
    return head + "".join(Path(__file__).with_name(name).read_text("utf-8") for name in files)


def compiled(device: Device) -> dict[str, Kernel]:
    if not device.traits.float64:
        raise NoDeviceError(f"{device} has no float64")
    kernels = device.compile(source(device.api))
    for name, kernel in kernels.items():
        if device.largest_group(kernel) < (needed := LANES if name == "redo" else GROUP):
            raise NoDeviceError(f"{device} cannot run the kernel {name} in groups of {needed}")
    return kernels
