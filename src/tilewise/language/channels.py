"""Reading an `axis=` or an index as the channels, the one axis that a symbolic value has."""

from typing import Any

from tilewise.errors import LanguageError
from tilewise.language.context import current


def means_channels(axis: Any) -> bool:
    """For a whole image, where `axis` counts as NumPy's does. Grey has its channel last."""
    layout = current().layout
    layout += "C" * ("C" not in layout)
    return axis in (layout.index("C"), layout.index("C") - len(layout))


def only_channels(axis: Any) -> None:
    """Refuses `np.median(img)` in a fused function, which reads as that of the whole image."""
    trace = current()
    if trace.in_stencil:
        if axis not in (None, 0, -1):
            raise LanguageError(f"a pixel has one axis, its channels, and so no axis {axis}")
    elif not means_channels(axis):
        raise LanguageError(
            "on a whole image this combines channels only, and needs their axis: "
            f"axis={(trace.layout + 'C').index('C')}; tw.reduce combines pixels"
        )


def channel_index(index: Any) -> Any:
    if not isinstance(index, tuple):
        return index
    whole = [each is ... or (isinstance(each, slice) and each == slice(None)) for each in index]
    channels_last = current().layout.find("C") in (-1, len(current().layout) - 1)
    if len(index) > 1 and all(whole[:-1]) and channels_last:
        return index[-1]
    raise LanguageError(
        "only channels can be indexed here, as in pixel[0] or img[..., 0]; "
        "neighbours are read from the image arguments of a @tw.stencil"
    )
