"""A short use of every dependency. `.ci/run` runs it on the built wheel, with the lowest versions
that are allowed.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import av
import dask.array as da
import distributed
import numpy as np
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw
from tilewise.media import formats
from tilewise.runtime.cuda import nvrtc
from tilewise.tools.selftest import CASES, disagreement

PHOTO = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
GREY = PHOTO[..., 0].astype(np.float32)


def command(*words):
    subprocess.run(
        [sys.executable, "-m", "tilewise", *words], check=True, stdout=subprocess.DEVNULL
    )


def files_in(package):
    found = (each.relative_to(package) for each in package.rglob("[!.]*") if each.is_file())
    return {each for each in found if "__pycache__" not in each.parts}


def check_wheel():
    source, installed = Path(__file__).parents[1] / "src/tilewise", Path(tw.__file__).parent
    assert not installed.samefile(source), "this is the source, and not an installed wheel"
    assert not (lacking := files_in(source) - files_in(installed)), f"the wheel lacks {lacking}"


def use_devices():
    for name, cases in CASES.items():
        for device in ("cpu", "webgpu") if name in ("gaussian", "scan") else ("cpu",):
            assert not (fault := disagreement(cases[0], device)), f"{name} on {device}: {fault}"
    assert_array_equal(np.from_dlpack(tw.asarray(GREY), copy=True), GREY)
    source = str(tw.export(tw.gaussian, GREY, 2, target="cuda"))
    for release in nvrtc.OLDEST_GPUS:
        assert nvrtc.find(release).cubin(source, 90).startswith(b"\x7fELF")


def use_exports(folder):
    tw.export(tw.gaussian, PHOTO, 2, target="metal").save(folder / "Blur")
    assert (folder / "Blur/Package.swift").is_file()


def use_images(folder):
    flat = np.full_like(PHOTO, 96)
    for kind in formats.FORMATS:
        pixels = flat if kind.holds(flat.dtype) else flat.astype(np.float32)
        tw.imwrite(path := folder / f"flat{kind.extensions[0]}", pixels)
        assert_allclose(tw.imread(path), pixels, atol=2, err_msg=kind.name)
    tw.imwrite(folder / "photo.tif", PHOTO)
    command("blur", "--help")
    command("blur", folder / "photo.tif", folder / "soft.png", "--sigma", "2")
    assert_array_equal(tw.imread(folder / "soft.png"), tw.gaussian(PHOTO, 2))


def use_video(folder):
    with av.open(folder / "clip.mp4", "w") as clip:
        stream = clip.add_stream("h264", 25, width=64, height=48)
        for frame in [av.VideoFrame.from_ndarray(PHOTO, "rgb24") for _ in range(5)] + [None]:
            clip.mux(stream.encode(frame))
    command("blur", folder / "clip.mp4", folder / "soft.mp4", "--sigma", "2")
    with av.open(folder / "soft.mp4") as clip:
        assert len([*clip.decode(video=0)]) == 5


def use_chunks(folder):
    stored = zarr.create_array(folder / "grey.zarr", shape=GREY.shape, chunks=(16, 32), dtype="f4")
    stored[:] = GREY
    with distributed.Client(processes=False, n_workers=1, dashboard_address=None):
        assert_array_equal(tw.gaussian(da.from_zarr(stored), 2).compute(), tw.gaussian(GREY, 2))


if __name__ == "__main__":
    check_wheel()
    use_devices()
    with tempfile.TemporaryDirectory() as folder:
        for use in (use_exports, use_images, use_video, use_chunks):
            use(Path(folder))
