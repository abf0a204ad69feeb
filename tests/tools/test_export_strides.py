"""An export's strides follow the size that it is run at, however narrow its example was."""

import numpy as np
import pytest

import tilewise as tw
from tests.support import hosts


@pytest.mark.parametrize("width", [1, 4])
def test_a_column_of_a_narrow_example(width):
    totals = tw.fuse(lambda img: np.cumsum(img[:, 0]))
    exported = tw.export(totals, np.zeros((6, width), "f4"), target="wgsl")
    img = np.arange(15, dtype="f4").reshape(5, 3)
    result = hosts.run_wgsl(exported, {"img": img}, height=5, width=3)["result"]
    np.testing.assert_array_equal(result, np.cumsum(img[:, 0]))
