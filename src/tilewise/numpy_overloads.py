"""Registers the library's versions of NumPy's functions, for whole images in a fused function.

The language lies below the library, and the library uses only what is public, so neither can.
"""

import numpy as np

from tilewise.language.numpy.on_images import ON_WHOLE_IMAGES, register_reduction
from tilewise.library import counting

for _name in ("median", "quantile", "percentile", "nanmedian", "nanquantile", "nanpercentile"):
    register_reduction(getattr(np, _name), counting.numpys_quantile)
ON_WHOLE_IMAGES[np.histogram] = counting.numpys_histogram
