"""The model of Metal that other tests rest on, tried with handwritten source."""

import numpy as np
import pytest
from scipy import ndimage

from tests.support import msl

PREAMBLE = "#include <metal_stdlib>\nusing namespace metal;\n"


def kernel(body, *arguments, before=""):
    listed = ",\n    ".join(arguments)
    return f"{PREAMBLE}{before}\nkernel void run(\n    {listed}) {{\n{body}\n}}\n"


def run(source, *bound, grid=(1, 1, 1), group=(1, 1, 1), **options):
    given = [each.ctypes.data if isinstance(each, np.ndarray) else each for each in bound]
    msl.library(source).dispatch("run", given, grid, group, **options)


VECTORS = {
    "float4(v.rgb, 1.0f)": (1.5, -2.5, 3, 1),
    "float4(v.wz, n.x, 7)": (4, 3, 7, 7),
    "float4(half4(v * 1000.1f))": (1500, -2500, 3000, 4000),
    "2 * v.xxyy - 1.0f": (2, 2, -6, -6),
    "float4(uchar4(n) * uchar(100))": (188, 68, 0, 44),
    "float4(n / int4(2, 2, 1, -1) + n % 4)": (6, -6, 0, 0),
    "float4(n << 33u | n >> uint4(1))": (15, -2, 0, 7),
    "select(v, float4(0), v > 2.0f || n == 7)": (0, -2.5, 0, 0),
    "float4(any(n < 0), all(n < 7), any(n.xzw < 0), all(!isnan(v)))": (1, 0, 0, 1),
    "clamp(v, 0.0f, 3.5f) + min(v, 0.0f)": (1.5, -2.5, 3, 3.5),
    "fma(float4(2), abs(v), rint(v)) + floor(-v)": (3, 5, 6, 8),
    "precise::pow(precise::sqrt(v * v), float4(2))": (2.25, 6.25, 9, 16),
    "as_type<float4>(as_type<uint4>(v) ^ 0x80000000u)": (-1.5, 2.5, -3, -4),
    "changed(v)": (5, -5, 3, 3),
    "float4(float3(half3(rows[1])) + rows[0], dot(LUMA, v.xyz))": (3, 5, 7, 5.5),
    "(n.x > 0 ? table[1] : v) + table[0].wzyx + params.rgb": (8, 8, 8, 8),
}
HELPERS = """struct Parameters {
  float rgb;
};
constant float3 LUMA = float3(1.0f, 2.0f, 3.0f);
static void twice(thread float4& v) { v *= 2.0f; }
static float4 changed(float4 v) { twice(v); v.xz += float2(2, -3); v.a = v[2]; return v; }"""


def test_vectors():
    body = "const float4 v = float4(1.5f, -2.5f, 3, 4);\nconstexpr int4 n = int4(7, -7, 0, 3);\n"
    body += "\n".join(f"out[{row}] = {each};" for row, each in enumerate(VECTORS))
    arguments = (
        "device float4* out [[buffer(0)]]",
        "const device packed_float3* rows [[buffer(1)]]",
        "constant float4* table [[buffer(2)]]",
        "constant Parameters& params [[buffer(3)]]",
    )
    out, numbers = np.zeros((len(VECTORS), 4), "f4"), np.arange(8, dtype="f4")
    source = kernel(body, *arguments, before=HELPERS)
    run(source, out, numbers, numbers, numbers[1:])
    assert dict(zip(VECTORS, map(tuple, out), strict=True)) == VECTORS
    for bound in ((numbers, numbers[1:]), (numbers.view("u1")[1:], numbers)):
        with pytest.raises(msl.Rejected, match="aligned"):
            run(source, out, *bound, numbers)


@pytest.mark.parametrize(
    "wrong",
    [
        "half4 h = v;",
        "v + half4(v);",
        "n + uint2(n);",
        "n * 0.5f;",
        "v.xyz + v;",
        "float4(half3(v.xyz), 1.0f);",
        "float4(v.xy, 1.0f);",
        "n.xyz;",
        "v.xx = v.zw;",
        "v % v;",
        "1 << n;",
        "if (n < 0) return;",
        "n < 0 ? n : -n;",
        "select(v, v, n < 0);",
        "any(n);",
        "floor(n);",
        "min(n.x, 1u);",
        "precise::exp(half4(v));",
        "as_type<uint2>(v);",
        "float& x = v.x;",
        "float t[n.x];",
        "img.read(n);",
        "img.write(v, uint2(n));",
        "img.sample(sampler(), v.xy);",
        "constexpr sampler s(coord::pixel, address::repeat);",
    ],
)
def test_what_metal_refuses_is_refused(wrong):
    def source(line):
        texture = "texture2d<float, access::read> img [[texture(0)]]"
        return kernel(f"float4 v = 0;\nint2 n = 0;\n{line}", texture)

    msl.library(source(""))
    with pytest.raises(msl.Rejected):
        msl.check(source(wrong))


TRANSPOSE = kernel(
    """  constexpr int SPAN = TILE + 1;
  threadgroup half2 tile[TILE][SPAN];
  threadgroup atomic_uint count;
  float unset[2][TILE];
  if (index == 0) atomic_store_explicit(&count, 0, memory_order_relaxed);
  tile[local.y][local.x] = half2(pixel);
  if (group.x == 2) return;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  atomic_fetch_add_explicit(&count, 1, memory_order_relaxed);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (any(pixel >= uint2(13, 7))) return;
  const bool is_poisoned = isnan(unset[1][3]) && all(isnan(tile[1][TILE]));
  const uint counted = atomic_load_explicit(&count, memory_order_relaxed) * is_poisoned;
  out[pixel.y * 13 + pixel.x] = int4(int2(tile[local.x][local.y]), counted, simd_sum(1));""",
    "device int4* out [[buffer(0)]]",
    "uint2 local [[thread_position_in_threadgroup]]",
    "uint2 group [[threadgroup_position_in_grid]]",
    "uint2 pixel [[thread_position_in_grid]]",
    "uint index [[thread_index_in_threadgroup]]",
    before="constant int TILE = 8;",
)


@pytest.mark.parametrize("backwards", [False, True])
def test_threadgroups_of_two_axes(backwards):
    out = np.zeros((7, 13, 4), "i4")
    run(TRANSPOSE, out, grid=(24, 8, 1), group=(8, 8, 1), backwards=backwards)
    y, x = np.indices((7, 13))
    active = np.where(x < 8, 8, 5) * np.where(y < 4, 4, 3)
    np.testing.assert_array_equal(out, np.dstack([x // 8 * 8 + y, x % 8, 0 * x + 64, active]))


def test_some_threads_may_not_return_before_a_barrier():
    source = TRANSPOSE.replace("group.x == 2", "local.y == 2")
    with pytest.raises(msl.Rejected, match="diverged"):
        run(source, np.zeros((7, 13, 4), "i4"), grid=(8, 8, 1), group=(8, 8, 1))


def test_an_index_may_not_run_into_the_next_row():
    source = TRANSPOSE.replace("tile[local.x][local.y]", "tile[0][local.y + 4]")
    with pytest.raises(msl.Rejected, match="out of bounds"):
        run(source, np.zeros((7, 13, 4), "i4"), grid=(8, 8, 1), group=(8, 8, 1))


def copying(lane):
    return kernel(
        "out.write(img.read(pixel, 1), pixel);",
        f"texture2d_array<{lane}, access::read> img [[texture(0)]]",
        f"texture2d<{lane}, access::write> out [[texture(1)]]",
        "uint2 pixel [[thread_position_in_grid]]",
    )


@pytest.mark.parametrize(
    ("lane", "first", "given", "second", "expected"),
    [
        ("float", "rgba32float", (-1, 0.5, 2, np.nan), "rgba8unorm", (0, 128, 255, 0)),
        ("float", "rgba32float", (2049.9, -2051.9, 1e6, 1), "rgba16float", (2048, -2050, 65504, 1)),
        ("half", "rgba32float", (2049.9, -2051.9, 1e6, 1), "rgba16float", (2050, -2052, np.inf, 1)),
        ("float", "rg8unorm", (51, 255), "rgba32float", (0.2, 1, 0, 1)),
        ("int", "rgba32sint", (-200, -5, 200, 5), "rgba8sint", (-128, -5, 127, 5)),
        ("uint", "rg32uint", (2**32 - 1, 9), "rg16uint", (65535, 9)),
    ],
)
def test_formats_convert(lane, first, given, second, expected):
    img, out = msl.Texture(first, (2, 1, 1)), msl.Texture(second, (1, 1))
    img.texels[1] = given
    run(copying(lane), img, out)
    np.testing.assert_array_equal(out.texels[0, 0], np.array(expected, out.texels.dtype))


def test_textures_must_suit_and_be_large_enough():
    img, out = msl.Texture("r8unorm", (2, 3, 4)), msl.Texture("r8unorm", (3, 4))
    for bound, said in [
        ((img, msl.Texture("r8unorm", (3, 3))), "out of bounds"),
        ((msl.Texture("r8unorm", (1, 3, 4)), out), "out of bounds"),
        ((img, msl.Texture("r8uint", (3, 4))), "cannot be"),
        ((out, out), "cannot be"),
        ((img, out.texels), "no texture"),
    ]:
        with pytest.raises(msl.Rejected, match=said):
            run(copying("float"), *bound, grid=(4, 3, 1))


SAMPLERS = {
    "coord::pixel, filter::linear": (1, "nearest"),
    "coord::pixel, address::clamp_to_zero, filter::linear": (1, "grid-constant"),
    "s_address::repeat, t_address::repeat, filter::linear": (1, "grid-wrap"),
    "address::mirrored_repeat, filter::linear": (1, "reflect"),
    "filter::nearest": (0, "nearest"),
}


def test_samplers(rng):
    body = "\n".join(
        f"constexpr sampler s{row}({options});\nout[{row} * 50 + i] = "
        f"img.sample(s{row}, (at[i] + 0.5f) / {1 if 'pixel' in options else 'float2(8, 4)'}).r;"
        for row, options in enumerate(SAMPLERS)
    )
    arguments = (
        "texture2d<float> img [[texture(0)]]",
        "const device float2* at [[buffer(1)]]",
        "device float* out [[buffer(2)]]",
        "uint i [[thread_position_in_grid]]",
    )
    img, at = rng.random((4, 8), "f4"), (rng.integers(-40, 90, (50, 2)) / 8 + 1 / 16).astype("f4")
    out = np.zeros((len(SAMPLERS), 50), "f4")
    run(kernel(body, *arguments), msl.Texture("r32float", img.shape, img), at, out, grid=(50, 1, 1))
    for row, (order, mode) in zip(out, SAMPLERS.values(), strict=True):
        expected = ndimage.map_coordinates(img, at.T[::-1], order=order, mode=mode)
        np.testing.assert_allclose(row, expected, atol=1e-6)


DRAWING = f"""{PREAMBLE}
struct Colors {{
  float2 where [[color(0)]];
  uint4 rgb [[color(1)]];
}};
vertex float4 corners(uint corner [[vertex_id]]) {{
  return float4(corner == 1 ? 3 : -1, corner == 2 ? 3 : -1, 0, 1);
}}
fragment Colors shade(float4 pixel [[position]]) {{
  Colors colors = {{}};
  colors.where = pixel.xy;
  colors.rgb.y = 5;
  return colors;
}}
"""


def test_a_draw_shades_each_pixel_that_it_covers():
    targets = msl.Texture("rg32float", (3, 5)), msl.Texture("rg8uint", (3, 5))
    msl.library(DRAWING).draw("corners", "shade", [], targets)
    np.testing.assert_array_equal(targets[0].texels, np.dstack(np.indices((3, 5))[::-1]) + 0.5)
    assert (targets[1].texels == (0, 5)).all()
    with pytest.raises(msl.Rejected, match="cover"):
        msl.library(DRAWING.replace("? 3", "? 1")).draw("corners", "shade", [], targets)
    with pytest.raises(msl.Rejected, match="cannot be"):
        msl.library(DRAWING).draw("corners", "shade", [], targets[::-1])
