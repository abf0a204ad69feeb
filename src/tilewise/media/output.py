"""What is asked of an output file, and what it will not carry over from its input."""

from dataclasses import dataclass
from pathlib import Path

from tilewise.files import FileError, errors_about, is_same_file


@dataclass(frozen=True)
class Encoding:
    """The options for an output. None leaves a choice to the input and the format."""

    quality: int | None = None
    depth: int | None = None
    """Bits in a sample; 32 is floating point."""
    codec: str | None = None
    audio: bool = True


class Losses:
    """Everything that one output will not carry, each as a noun phrase such as "the gain map"."""

    def __init__(self, source: Path, target: Path | None) -> None:
        self._source, self._target = source, target
        self._lost: dict[str, None] = {}

    def add(self, *lost: str) -> None:
        self._lost.update(dict.fromkeys(lost))

    def __bool__(self) -> bool:
        return bool(self._lost)

    def __str__(self) -> str:
        return "; ".join(self._lost)

    def spare_input(self) -> None:
        """Raises if something is lost and the output would replace the input, its only copy."""
        if self and self._target and is_same_file(self._source, self._target):
            with errors_about(self._target):
                raise FileError(
                    f"it is left as it was, since the result would lose: {self}. Write another file"
                )
