"""Cuts a product into blocks, whose residues and sums fit a bounded workspace."""

from dataclasses import dataclass, replace

from fatsimd.exact.gpu.kernels import LONGEST_CHUNK, SPAN, TILE

_MOST_PRODUCTS = 65535  # in one call of cuBLAS, which may make them one dimension of a grid


@dataclass(frozen=True)
class Block:
    """Its extents include the padding."""

    planes: int  # the narrow products of one matrix
    matrices: int
    rows: int
    columns: int
    terms: int

    @property
    def elements(self) -> int:
        return self.matrices * self.rows * self.columns

    @property
    def buffers(self) -> tuple[int, int, int, int]:
        """The bytes of A's residues, of B's, of the sums, and of the list of pending elements."""
        line = self.planes * self.matrices * self.terms
        return line * self.rows, line * self.columns, 4 * self.planes * self.elements, 4 * self.elements


def _even_part(total: int, most: int, step: int) -> int:
    """Splits `total` evenly into parts of up to `most`, so that the last is not mostly padding.
    Returns their size, rounded up to a multiple of `step`."""
    parts = -(-total // most)
    return -(-total // (parts * step)) * step


def choose_block(planes: int, matrices: int, m: int, k: int, n: int, limit: int) -> Block:
    """The largest block that fits `limit` bytes. B's residues are reused for every block of rows, so the
    rows shrink before the columns do."""
    block = Block(
        planes,
        _even_part(matrices, _MOST_PRODUCTS // planes, 1),
        _even_part(m, m, TILE),
        _even_part(n, n, TILE),
        _even_part(k, LONGEST_CHUNK, SPAN),
    )
    while sum(block.buffers) > limit:
        if block.matrices > 1:
            block = replace(block, matrices=_even_part(matrices, block.matrices // 2, 1))
        elif block.terms > max(16 * block.columns, 16 * block.rows, SPAN):
            block = replace(block, terms=_even_part(k, block.terms // 2, SPAN))
        elif block.rows > max(block.columns // 4, TILE):
            block = replace(block, rows=_even_part(m, block.rows // 2, TILE))
        elif block.columns > TILE:
            block = replace(block, columns=_even_part(n, block.columns // 2, TILE))
        else:
            break
    return block
