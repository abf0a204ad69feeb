"""Files for tests: public ones where they are at hand, and generated ones."""

import contextlib
import io
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

PUBLIC = Path(__file__).resolve().parents[3] / "shared" / "files"


def public(pattern):
    found = sorted(PUBLIC.glob(pattern))
    if not found:
        pytest.skip(f"the public test files {pattern} are not in {PUBLIC}")
    return found


def noise(shape, dtype=np.uint8):
    rng = np.random.default_rng(1)
    if np.dtype(dtype).kind == "f":
        return rng.normal(0, 100, shape).astype(dtype)
    return rng.integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def ramp(height=40, width=56):
    """Smooth, so that lossy formats keep it, and unlike itself however it is rotated."""
    y, x = np.mgrid[:height, :width]
    return np.dstack([40 + x * 170 // width, 40 + y * 170 // height, 0 * x + 90]).astype(np.uint8)


def encoded(image, kind, **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    data = io.BytesIO()
    image.save(data, kind, **options)
    return data.getvalue()


def difference(a, b):
    assert np.shape(a) == np.shape(b)
    return np.abs(np.asarray(a, float) - np.asarray(b, float))


@contextlib.contextmanager
def file_size_limit(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def tilewise(*words):
    """Runs the command in this process. Gives its exit status, output and errors."""
    from tilewise.cli import main

    output, errors = io.StringIO(), io.StringIO()
    handler = signal.getsignal(signal.SIGTERM)
    with (
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(errors),
        pytest.raises(SystemExit) as stop,
    ):
        main([str(word) for word in words])
    signal.signal(signal.SIGTERM, handler)
    return stop.value.code, output.getvalue(), errors.getvalue()


def succeeds(*words):
    """Runs a command that may replace its output, and that has nothing to say."""
    outcome = tilewise(*words, "--overwrite")
    assert outcome == (0, "", ""), outcome


def loses(*words):
    """What a command that succeeds says that it did not carry over."""
    status, output, errors = tilewise(*words, "--overwrite")
    assert (status, output, errors.count("\n")) == (0, "", 1), errors
    assert "not carried over: " in errors, errors
    return errors.strip().partition("not carried over: ")[2]


def spares(*words):
    """The line with which a command refuses to replace its input, the last word."""
    before = Path(words[-1]).read_bytes()
    line = fails(*words, words[-1])
    assert "left as it was" in line and Path(words[-1]).read_bytes() == before
    return line


def fails(*words):
    """The one line printed by a command that may replace its output."""
    status, output, errors = tilewise(*words, "--overwrite")
    assert (status, output, errors.count("\n")) == (1, "", 1), errors
    return errors
