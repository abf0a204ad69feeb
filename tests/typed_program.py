"""A user's program, for mypy to check. Under `strict`, each `ignore` must meet its error."""

from typing import Any, assert_type

import numpy as np

import tilewise as tw


@tw.stencil(mode="wrap")
def weighted(img: Any, offset: tw.Const, weights: tw.Table) -> Any:
    return tw.sqrt(img[0, offset]) * weights[0]


@tw.kernel
def fill(out: Any) -> None:
    out[tw.position()] = 1


def program() -> None:
    photo = assert_type(tw.imread("photo.png"), np.ndarray[Any, Any])
    tw.imwrite("soft.png", assert_type(tw.gaussian, tw.Function)(photo, 2.0), quality=90)
    assert_type(tw.asarray(photo, "cpu").shape, tuple[int, ...])
    assert_type(tw.export(weighted, photo, 1, [2], target="metal").swift, str | None)
    assert_type(tw.check(fill[1, 32], photo).ok, bool)
    assert_type(tw.explain(tw.sobel, photo).verdict, str)
    assert_type(tw.tune(tw.sobel, photo, seconds=1), tw.Schedule)
    assert_type(tw.read_cube("film.cube"), tw.Cube)
    tw.gausian(photo, 2.0)  # type: ignore[attr-defined]
    tw.imwrite(3, photo)  # type: ignore[arg-type]
