"""Lookup tables, `.cube` files and grading."""

import itertools

import numpy as np
import pytest
import scipy.ndimage

import tilewise as tw
from tests.support.reference import assert_close, random_image
from tests.support.samples import public
from tilewise.tools.reference import tetrahedral

CORNERS = "\n".join(f"{r} {g} {b}" for b, g, r in itertools.product((0, 1), repeat=3))
IDENTITY = f'TITLE "Été #1"\nLUT_3D_SIZE 2\n{CORNERS}\n'


@pytest.fixture
def read(tmp_path):
    def read(contents):
        path = tmp_path / "look.cube"
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return tw.read_cube(path)

    return read


@pytest.mark.parametrize("length", [1, 200, 3_000_000])
@pytest.mark.parametrize(
    ("entries", "indices"), [("f4", "i8"), ("u1", "i4"), ("f2", "u2"), ("i8", "i4")]
)
def test_lookup_is_clamped_indexing(device, rng, length, entries, indices):
    table = random_image(rng, length, entries)
    index = rng.integers(-3, length + 3, (3, 7, 37)).astype(indices)
    result = tw.lookup(table, index, device=device)
    assert result.dtype == table.dtype
    np.testing.assert_array_equal(result, table[index.astype(int).clip(0, length - 1)])


@pytest.mark.parametrize("shape", [(3, 40, 6), (2, 3, 20, 40)])
def test_no_view_of_an_index_needs_a_layout(device, rng, shape):
    table, index = random_image(rng, 256, "u1"), random_image(rng, shape, "u1")
    for view in (index[..., ::-1], index[:, ::2], np.asfortranarray(index)):
        np.testing.assert_array_equal(tw.lookup(table, view, device=device), table[view])


def test_a_float_index_interpolates(device, rng):
    table, index = random_image(rng, 50, "u1"), random_image(rng, (9, 40, 3)) * 50
    assert_close(tw.lookup(table, index, device=device), np.interp(index, range(50), table))
    odd = np.array([0, np.nan, np.inf, -np.inf], np.float32)
    result = tw.lookup(np.array([1, np.inf, 3], np.float32), odd, device=device)
    np.testing.assert_array_equal(result, [1, np.nan, 3, 1])


def test_rows_become_channels_and_a_lookup_fuses(device, rng):
    palette, img = random_image(rng, (256, 3), "u1"), random_image(rng, (9, 40), "u1")

    @tw.fuse
    def false_colour(img, palette: tw.Table):
        return tw.lookup(palette, tw.median(img, 3))

    np.testing.assert_array_equal(
        false_colour(img, palette, device=device), palette[tw.median(img, 3)]
    )


@pytest.mark.parametrize(("dtype", "full"), [("u1", 255), ("u2", 65535), ("f4", 1)])
@pytest.mark.parametrize("size", [2, 33])
def test_grade(device, rng, dtype, full, size):
    cube, img = (
        tw.Cube(random_image(rng, (size, size, size, 3))),
        random_image(rng, (6, 35, 4), dtype),
    )
    img[0, :, 1], img[1, :, 2], img[2, :, 1:3] = img[0, :, 0], img[1, :, 1], img[2, :, :1]  # ties
    colours = img[..., :3].astype(float) / full
    exact = np.apply_along_axis(lambda each: tetrahedral(cube.table, each), -1, colours)
    result = tw.grade(img, cube, device=device)
    assert result.dtype == img.dtype
    assert_close(result, np.dstack([exact * full, img[..., 3]]), 2 * full)
    places = np.moveaxis(colours.clip(0, 1)[..., ::-1], -1, 0) * (size - 1)
    planes = [
        scipy.ndimage.map_coordinates(cube.table[..., c], places, order=1, mode="nearest")
        for c in range(3)
    ]
    assert_close(
        tw.grade(img[..., :3], cube, "trilinear", device=device), np.dstack(planes) * full, 2 * full
    )


def test_red_varies_fastest_and_the_domain_is_obeyed(device, read):
    red = np.array([[[255, 0, 0]]], np.uint8)
    assert tw.grade(red, read(IDENTITY), device=device).tolist() == red.tolist()
    for domain in ("DOMAIN_MAX 2 2 2\n", "LUT_3D_INPUT_RANGE 0 2\n"):
        assert (
            tw.grade(np.ones((1, 1, 3), "f4"), read(domain + IDENTITY), device=device) == 0.5
        ).all()


def test_a_shaper_comes_before_the_table(device, read):
    cube = read(
        f"LUT_1D_SIZE 3\nLUT_1D_INPUT_RANGE 0 4\nLUT_3D_SIZE 2\n0 0 0\n.8 .6 .4\n1 1 1\n{CORNERS}"
    )
    assert_close(tw.grade(np.array([[[2, 1, 3]]], "f4"), cube, device=device), [[[0.8, 0.3, 0.7]]])


@pytest.mark.parametrize(
    "saved",
    [
        IDENTITY.replace("\n", "\r\n"),
        IDENTITY.replace("\n", "\r"),
        "\ufeff" + IDENTITY,
        IDENTITY.replace(" ", "\t").replace("\t#", " #"),
        IDENTITY.replace("\n", " \n\n  "),
        "# made by hand\n" + IDENTITY.replace("\n", "  # a remark\n"),
        IDENTITY.replace("TITLE", "title").replace("LUT_3D_SIZE", "lut_3d_size").rstrip(),
        IDENTITY.replace("1 1 1", "1.0E+00 +1. 1.000"),
    ],
)
def test_a_file_as_people_save_it(read, saved):
    cube = read(saved)
    np.testing.assert_array_equal(cube.table, read(IDENTITY).table)
    assert cube.title == "Été #1"


def test_a_title_in_an_old_encoding_does_no_harm(read):
    np.testing.assert_array_equal(read(IDENTITY.encode("cp1252")).table, read(IDENTITY).table)


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (IDENTITY + "1 1 1\n", "line 2: .*8 rows, but there are 9"),
        (IDENTITY.replace("0 1 0", "0 1"), "line 5: a row takes 3"),
        (IDENTITY.replace("0 1 0", "0 nan 0"), "line 5: .*finite"),
        (IDENTITY.replace("0 1 0", "0,0 1,0 0,0"), "line 5: .*decimal points"),
        (IDENTITY.replace("SIZE 2", "SIZE 300"), "line 2: .*from 2 to 256"),
        (IDENTITY + "LUT_3D_SIZE 3", "line 11: .*differs from that on line 2"),
        ("DOMAIN_MIN 0 1 0\n" + IDENTITY, "line 1: the least input"),
        ("LUT_IN_VIDEO_RANGE\n" + IDENTITY, "line 1: LUT_IN_VIDEO_RANGE is not supported"),
        (IDENTITY.encode("utf-16"), "line 1: .*UTF-16"),
        (CORNERS, "no LUT_3D_SIZE"),
        ("", "no LUT_3D_SIZE"),
    ],
)
def test_a_broken_file_names_the_line(read, broken, message):
    with pytest.raises(tw.Error, match=rf"look\.cube: .*{message}"):
        read(broken)


def test_opencolorios_files():
    paths = {path.stem: path for path in public("cube/*.cube")}

    def through(name, colour):
        return tw.grade(np.array([[colour]], "f4"), tw.read_cube(paths[name]))[0, 0]

    assert_close(through("iridas_1d", [0, 1.25, 1]), [0.4, 0.1, 3.2])
    assert_close(through("iridas_3d", [1, 1.25, 1]), [1, 0.5, 2])
    both = tw.read_cube(paths["resolve_1d3d"])
    shaped = np.array([np.interp(0.5, np.linspace(-1, 3, 6), curve) for curve in both.curves.T])
    assert_close(through("resolve_1d3d", [0.5] * 3), tetrahedral(both.table, shaped / 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda cube: tw.grade(np.ones((4, 4)), cube), "1 channel"),
        (lambda cube: tw.grade(np.ones((4, 4, 3)), "look.cube"), "read_cube"),
        (lambda cube: tw.grade(np.ones((4, 4, 3)), cube, "cubic"), "trilinear"),
        (lambda cube: tw.lookup(np.ones((2, 2, 2)), [0]), "1-D table"),
        (lambda cube: tw.Cube(np.ones((2, 2, 3))), r"\(n, n, n, 3\)"),
        (lambda cube: tw.read_cube("absent.cube"), "No such file"),
    ],
)
def test_bad_arguments(read, call, message):
    with pytest.raises(tw.Error, match=message):
        call(read(IDENTITY))


@pytest.mark.parametrize("channels", [(), (2,), (3,), (4,)])
def test_the_command(tmp_path, rng, channels):
    from tilewise.cli import main

    img = random_image(rng, (5, 9, *channels), "u1")
    tw.imwrite(tmp_path / "in.png", img)
    (tmp_path / "negative.cube").write_text("LUT_1D_SIZE 2\n1 1 1\n0 0 0\n")
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "grade",
                *(str(tmp_path / each) for each in ("in.png", "out.png")),
                "--lut",
                str(tmp_path / "negative.cube"),
            ]
        )
    planes, result = np.atleast_3d(img), tw.imread(tmp_path / "out.png")
    colours = 3 if planes.shape[2] >= 3 else 1
    assert (result[..., :3] == 255 - planes[..., :colours]).all()
    np.testing.assert_array_equal(result[..., 3:], planes[..., colours:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.read_cube(0), "path"),
        (lambda: tw.Cube(curves=[[0, 0, 0], [1, 1]]), "array of numbers"),
        (lambda: tw.lookup(None, [0]), "table must be an array"),
    ],
)
def test_arguments_of_the_wrong_kind(call, message):
    with pytest.raises(tw.Error, match=message):
        call()
