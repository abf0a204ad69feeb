"""The options of `tw.export` that choose the form of its source."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    target: str
    textures: bool = False
    fragment: bool = False
    name: str | None = None
    """The prefix of every kernel, type and class."""
    family: str | None = None
    """The least Apple GPU."""
    sampler: bool = False
    """Whether `sample` may use a texture's sampler."""
    row_strides: bool = False
    """Whether the host chooses the distance between the rows of each buffer."""
