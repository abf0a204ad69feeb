"""Image operations, each written once in the public language."""

from tilewise.library.derivatives import harris, laplace, sobel
from tilewise.library.linear import convolve, correlate, gaussian, separable, unsharp

__all__ = [
    "convolve",
    "correlate",
    "gaussian",
    "harris",
    "laplace",
    "separable",
    "sobel",
    "unsharp",
]
