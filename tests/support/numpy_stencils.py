"""Stencils of any size, run on whole NumPy arrays: the reference of `random_sizes`."""

import functools
import itertools
import types

import numpy as np


def inside(place, extent, mode):
    """The position that a border mode reads for `place`."""
    if mode in ("nearest", "constant"):
        return np.clip(place, 0, extent - 1)
    if mode == "wrap":
        return place % extent
    period = 2 * extent if mode == "reflect" else max(2 * extent - 2, 1)
    place = place % period
    return np.where(place < extent, place, period - place - (mode == "reflect"))


class _Window:
    """An image of shape ([channels,] batch, *spatial), read for every pixel of `grid` at once."""

    def __init__(self, array, grid, mode, cval):
        self.array, self.grid, self.cval = array, grid, cval
        self.shape = array.shape[-len(grid) :]
        self.modes = (mode,) * len(grid) if type(mode) is str else mode

    def at(self, *position):
        batch = np.arange(self.array.shape[-len(self.grid) - 1])
        index, is_own = [batch.reshape(-1, *[1] * len(self.grid))], True
        for place, extent, mode in zip(position, self.shape, self.modes, strict=True):
            index.append(inside(place, extent, mode))
            is_own = is_own & ((index[-1] == place) | (mode != "constant"))
        return np.where(is_own, self.array[..., *index], self.cval)

    def __getitem__(self, offsets):
        array = np.broadcast_to(self.array, (*self.array.shape[: -len(self.grid)], *self.grid))
        here = np.indices(self.grid, sparse=True)
        return _Window(array, self.grid, self.modes, self.cval).at(*map(np.add, here, offsets))


def letters_of(layout, array):
    return layout if array.ndim == len(layout) else layout.replace("C", "")


def size_of(layout, array):
    axes = zip(letters_of(layout, array), array.shape, strict=True)
    return tuple(extent for letter, extent in axes if letter in "DHW")


def in_numpy(layout, mode, cval):
    """What the text uses, for float64 arrays."""
    scope, size = types.SimpleNamespace(), functools.partial(size_of, layout)
    ordered = "CN" + "".join(each for each in layout if each in "DHW")

    def canonical(array):
        letters = letters_of(layout, array)
        letters, array = (letters, array) if "N" in letters else ("N" + letters, array[None])
        return array.transpose([letters.index(each) for each in ordered if each in letters])

    def laid_out(array):
        letters = ordered[-array.ndim :]
        if "N" not in layout:
            letters, array = letters.replace("N", ""), array.squeeze(letters.index("N"))
        return array.transpose([letters.index(each) for each in layout if each in letters])

    def stencil(body):
        def call(*args, mode=mode, cval=cval, shape=None):
            given = dict(zip(body.__code__.co_varnames, args, strict=False))
            grid = shape or size(given["u"])
            images = {name: canonical(given[name]) for name in "uv" if name in given}
            batch = max(each.shape[-len(grid) - 1] for each in images.values())
            sample, *here = np.indices((batch, *grid))
            scope.position = lambda axis=None: sample if axis else here
            result = body(**given | {n: _Window(e, grid, mode, cval) for n, e in images.items()})
            if type(result) is list:
                return laid_out(np.stack([each + 0.0 * sample for each in result]))
            return laid_out(result + 0.0 * sample)

        return call

    def windowed(combine):
        def call(img, size):
            offsets = [*itertools.product(*(range(-(n // 2), n // 2 + 1) for n in size))]
            return stencil(lambda u: combine([u[each] for each in offsets], axis=0))(img)

        return call

    vars(scope).update(
        Table=None,
        median=windowed(np.median),
        erode=windowed(np.min),
        stencil=stencil,
        size=size,
        whole=lambda value: np.asarray(value).astype(int),
        ranked=lambda values, rank: np.sort(np.broadcast_arrays(*values), 0)[rank],
        iterate=lambda step, count, state, *fixed: functools.reduce(
            lambda state, _: step(state, *fixed), range(count), state
        ),
    )
    return scope
