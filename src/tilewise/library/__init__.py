"""Image operations, each written once in the public language."""

from tilewise.library.background import MOG2
from tilewise.library.carving import carve
from tilewise.library.colour import Cube, grade, lookup
from tilewise.library.contrast import clahe, equalize, otsu
from tilewise.library.counting import histogram, quantile
from tilewise.library.derivatives import harris, laplace, sobel
from tilewise.library.distances import distance
from tilewise.library.edges import canny
from tilewise.library.flooding import reconstruct, watershed
from tilewise.library.fluid import Fluid
from tilewise.library.labels import fill_holes, label
from tilewise.library.linear import convolve, correlate, gaussian, separable, unsharp
from tilewise.library.measures import argwhere, regions
from tilewise.library.pyramids import pyr_down, pyr_up
from tilewise.library.rank import dilate, erode, median
from tilewise.library.resizing import resize
from tilewise.library.smoothing import bilateral, box
from tilewise.library.warping import remap, warp

__all__ = [
    "MOG2",
    "Cube",
    "Fluid",
    "argwhere",
    "bilateral",
    "box",
    "canny",
    "carve",
    "clahe",
    "convolve",
    "correlate",
    "dilate",
    "distance",
    "equalize",
    "erode",
    "fill_holes",
    "gaussian",
    "grade",
    "harris",
    "histogram",
    "label",
    "laplace",
    "lookup",
    "median",
    "otsu",
    "pyr_down",
    "pyr_up",
    "quantile",
    "reconstruct",
    "regions",
    "remap",
    "resize",
    "separable",
    "sobel",
    "unsharp",
    "warp",
    "watershed",
]
