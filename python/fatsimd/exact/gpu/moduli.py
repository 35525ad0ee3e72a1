"""The moduli of each substrate, and the constants that the kernels take them with."""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from fatsimd.exact.gpu.kernels import LIMBS, PIECE_BITS, PIECES, SHARE_BITS

PRODUCTS = {"int8": 1, "fp8": 3}  # for each modulus

# A candidate is taken if it is coprime with all before it. libsimd/kernels/exact/ozaki/e4m3.h explains fp8's.
_CANDIDATES = {"int8": range(256, 1, -1), "fp8": (1089, 1024, 961, 841, 625, 529, *range(511, 1, -1))}
_ROW_WORDS = 20  # struct modulus, with its padding


def needed(substrate: str, bound: float) -> tuple[int, ...]:
    """The fewest that tell apart all integers up to `bound` in magnitude, with a margin that lets a rough
    quotient find the right multiple of their product."""
    moduli, product = [], 1
    for candidate in _CANDIDATES[substrate]:
        if math.gcd(candidate, product) == 1:
            moduli.append(candidate)
            product *= candidate
            if product >= bound * (2 + 2**-10):
                break
    return tuple(moduli)


def _fixed(numerator: int, denominator: int, bits: int) -> int:
    return ((numerator << bits) + denominator // 2) // denominator


def _limbs(value: int) -> list[int]:
    """Signed, so that a limb times a residue is one instruction."""
    limbs = []
    for _ in range(LIMBS):
        limbs.append((value + 2**31) % 2**32 - 2**31)
        value = (value - limbs[-1]) >> 32
    return limbs


@functools.cache
def table(moduli: tuple[int, ...]) -> NDArray[np.uint32]:
    """A `struct modulus` for each modulus, and an extra row. That row's `basis` is the product of all moduli,
    and its `value` is the number of limbs which that product needs."""
    product, rows = math.prod(moduli), np.zeros((len(moduli) + 1, _ROW_WORDS), np.int64)
    for row, modulus in zip(rows, moduli, strict=False):
        inverse = pow(product // modulus, -1, modulus)
        base = math.isqrt(modulus) if modulus > 511 else 16
        words = [modulus, _fixed(1, modulus, 32), _fixed(inverse, modulus, SHARE_BITS), base]
        words += [*_limbs(product // modulus * inverse), -(-(1 << 16) // base)]
        words += [_fixed(pow(2, PIECE_BITS * piece, modulus), modulus, 32) for piece in range(PIECES)]
        row[: len(words)] = words
    rows[-1, 0], rows[-1, 4 : 4 + LIMBS] = (product.bit_length() + 1) // 32 + 1, _limbs(product)
    return rows.astype(np.uint32)
