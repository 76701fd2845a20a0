"""What the kernels share."""

import triton
import triton.language as tl


def tile_size(length: int) -> int:
    """`tl.dot` takes sides that are powers of two, from 16."""
    return max(16, triton.next_power_of_2(length))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Accumulates in float32. Three TF32 products keep float32 operands at about their own precision."""
    return tl.dot(a, b, input_precision="tf32x3")


@triton.jit
def locate(
    image: tl.tensor,
    window: tl.tensor,
    cell: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    P: tl.constexpr,
    Q: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The 64-bit index of the token in a cell of a P×Q window, and whether the map has a token there."""
    across = tl.cdiv(width, Q)
    row = window // across * P + cell // Q
    column = window % across * Q + cell % Q
    return (image.to(tl.int64) * height + row) * width + column, (cell < P * Q) & (row < height) & (column < width)


@triton.jit
def load_matrix(matrix: tl.tensor, SIDE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    rows, columns = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    return tl.load(matrix + rows * SIDE + columns, (rows < SIDE) & (columns < SIDE), 0.0)


@triton.jit
def store_matrix(matrix: tl.tensor, values: tl.tensor, SIDE: tl.constexpr, TILE: tl.constexpr) -> None:
    rows, columns = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    tl.store(matrix + rows * SIDE + columns, values, (rows < SIDE) & (columns < SIDE))
