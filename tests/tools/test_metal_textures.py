"""Metal exports that take textures are run, in the model of Metal, against the CPU."""

import re

import numpy as np
import pytest

import tilewise as tw
from tests.support import hosts, msl
from tests.support.reference import assert_close, random_image

STAGES = pytest.mark.parametrize("stage", ["compute", "fragment"])


@tw.stencil
def sharpen(img, gain):
    return img[0, 0] + (img[0, 0] * 2.0 - img[0, 1] - img[-2, 0]) * gain


def exported_for(function, img, *args, **options):
    example = np.zeros((8, 8, *img.shape[2:]), img.dtype)
    return tw.export(function, example, *args, target="metal", textures=True, **options)


def run(exported, img, **values):
    return hosts.run_metal(exported, {"img": img}, height=len(img), width=img.shape[1], **values)


def pixels(texels, like):
    return texels[..., : like.shape[2]] if like.ndim == 3 else texels[..., 0]


@STAGES
@pytest.mark.parametrize(
    ("dtype", "channels"), [("f4", ()), ("u1", (3,)), ("u1", (4,)), ("i2", (2,)), ("u2", ())]
)
def test_each_pixel_type_rounds_and_saturates(rng, stage, dtype, channels):
    img, options = random_image(rng, (19, 37, *channels), dtype), {"dtype": dtype, "mode": "mirror"}
    result = run(exported_for(sharpen, img, 1.0, stage=stage, **options), img, gain=0.75)["result"]
    np.testing.assert_array_equal(pixels(result, img), sharpen(img, 0.75, **options), strict=True)


@STAGES
def test_halves_round_to_nearest(rng, stage):
    img = random_image(rng, (19, 37, 4), "f2")
    result = run(exported_for(sharpen, img, 0.3, stage=stage, dtype="f2"), img)["result"]
    np.testing.assert_array_equal(result, sharpen(img, 0.3, dtype="f2"), strict=True)


@pytest.mark.parametrize("shape", [(1, 1), (3, 70), (41, 35)])
@pytest.mark.parametrize("mode", ["constant", "wrap"])
def test_a_tile_and_its_halo_stay_inside_the_texture(rng, shape, mode):
    img, options = random_image(rng, (*shape, 3)), {"mode": mode, "schedule": "staged"}
    result = run(exported_for(tw.gaussian, img, 1.5, **options), img)["result"]
    assert_close(pixels(result, img), tw.gaussian(img, 1.5, **options))


def test_an_array_of_textures(rng):
    img = random_image(rng, (2, 3, 30, 41))
    exported = tw.export(tw.gaussian, img, 1, target="metal", textures=True, layout="NCHW")
    result = hosts.run_metal(exported, {"img": img.transpose(0, 2, 3, 1)})["result"]
    assert_close(result[..., :3], tw.gaussian(img, 1, layout="NCHW").transpose(0, 2, 3, 1))


@STAGES
def test_two_results_and_a_table(rng, stage):
    @tw.stencil
    def grade(img, table: tw.Table):
        return table[img[0, 1]], img[0, 0] > img[1, 0]

    img, table = random_image(rng, (9, 21), "u1"), random_image(rng, (5000,))
    exported = exported_for(grade, img, table, stage=stage)
    results = hosts.run_metal(exported, {"img": img, "table": table}, height=9, width=21)
    graded, mask = (results[each.name] for each in exported.buffers if each.role == "output")
    np.testing.assert_array_equal(graded[..., 0], grade(img, table)[0])
    np.testing.assert_array_equal(mask[..., 0], grade(img, table)[1] * 255)


def test_a_texture_at_another_number_is_noticed(rng, monkeypatch):
    img = random_image(rng, (4, 5))
    exported = exported_for(sharpen, img, 1.0)
    moved = msl.library(re.sub(r"texture\(2\)", "texture(3)", str(exported)))
    monkeypatch.setattr(msl, "library", lambda _: moved)
    with pytest.raises(msl.Rejected, match="no texture is bound"):
        run(exported, img)
