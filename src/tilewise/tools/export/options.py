"""The options of `tw.export` that choose the form of its source."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from tilewise.errors import ArgumentError, ArgumentTypeError
from tilewise.tools.export.dialects import DIALECTS
from tilewise.tools.export.families import FIRST_CHIPS

_LONGEST_NAME = 40


def check_choice(option: str, value: object, choices: Iterable[str]) -> None:
    *others, last = listed = [*choices]
    if not isinstance(value, str) or value not in listed:
        spelt = ", ".join(f'"{each}"' for each in others)
        raise ArgumentError(f'{option} must be {spelt} or "{last}", not {value!r}')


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

    def __post_init__(self) -> None:
        check_choice("target", self.target, DIALECTS)
        if self.textures and self.target == "cuda":
            raise ArgumentError('textures and fragment shaders are for every target but "cuda"')
        if self.target == "glsl" and not self.fragment:
            raise ArgumentError("OpenGL ES 3.0 has no compute shaders; leave stage= out")
        if self.family is not None:
            check_choice("family", self.family, FIRST_CHIPS)
            if self.target != "metal":
                raise ArgumentError('family names an Apple GPU, and is for the target "metal"')
        kinds = {"name": str | None, "sampler": bool, "row_strides": bool}
        for option, kind in kinds.items():
            if not isinstance(value := getattr(self, option), kind):
                raise ArgumentTypeError(
                    f"{option} is {'True or False' if kind is bool else 'text'}, not {value!r}; "
                    "give a function's own argument of that name by position"
                )
        if self.name is not None and not (
            re.fullmatch("[A-Za-z](_?[A-Za-z0-9])*", self.name) and len(self.name) <= _LONGEST_NAME
        ):
            raise ArgumentError(
                f"name must be up to {_LONGEST_NAME} ASCII letters, digits and single underscores "
                f'between them, and begin with a letter, as "soft_glow" does; not {self.name!r}'
            )
