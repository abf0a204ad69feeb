"""`tw.matmul`."""

from typing import Any

from tilewise.api.function import fuse
from tilewise.language import products


@fuse(layout="...HW")
def matmul(a: Any, b: Any) -> Any:
    """`a @ b`, for vectors, matrices, and batches of them that broadcast.

    In a fused function, the pointwise work on the product joins its kernel. Products of 8- and
    16-bit integers are exact, and int64.

    >>> import numpy as np, tilewise as tw
    >>> @tw.fuse
    ... def layer(x, weights, bias):
    ...     return tw.maximum(tw.matmul(x, weights) + bias, 0)
    >>> layer(np.eye(2), np.array([[1.0, -2.0], [3.0, 4.0]]), np.array([0.5, 0.5]))
    array([[1.5, 0. ],
           [3.5, 4.5]])
    """
    return products.matmul(a, b)
