// Texels in memory, Metal's conversions between them and a shader's types, and drawing.
#pragma once
#include "../textures.h"

namespace Gpu {
struct Texture {
  enum Encoding { UNORM, UINT, SINT, FLOAT };
  char* texels;
  uint size[3], components, bytes;
  Encoding encoding;
};

uint extent(const Texture* texture, int axis) { return texture->size[axis]; }

static char* texel_at(const Texture* texture, uint x, uint y, uint slice) {
  const uint* size = texture->size;
  if (x >= size[0] || y >= size[1] || slice >= size[2]) {
    fail("a texture was accessed out of bounds");
    return texture->texels;
  }
  const ulong index = (ulong(slice) * size[1] + y) * size[0] + x;
  return texture->texels + index * texture->components * texture->bytes;
}

static double load_component(const Texture* texture, const char* place) {
  const uint bytes = texture->bytes;
  if (texture->encoding == Texture::FLOAT) return bytes == 2 ? float(*(half*)place) : *(float*)place;
  if (texture->encoding == Texture::SINT)
    return bytes == 1 ? *place : bytes == 2 ? *(short*)place : *(int*)place;
  const uint bits = bytes == 1 ? *(uchar*)place : bytes == 2 ? *(ushort*)place : *(uint*)place;
  return texture->encoding == Texture::UINT ? double(bits) : bits / float((1 << 8 * bytes) - 1);
}

static half toward_zero(float value) {
  const half nearest = value;
  const bool is_further = metal::abs(float(nearest)) > metal::abs(value);
  return as_type<half>(ushort(as_type<ushort>(nearest) - is_further));
}

static void store_component(const Texture* texture, char* place, double value) {
  if (texture->encoding == Texture::FLOAT) {
    if (texture->bytes == 2) *(half*)place = toward_zero(value);
    else *(float*)place = value;
    return;
  }
  const long count = 1l << 8 * texture->bytes;
  const long least = texture->encoding == Texture::SINT ? -count / 2 : 0;
  if (texture->encoding == Texture::UNORM)
    value = metal::rint(metal::saturate(float(value)) * (count - 1));
  const long saturated = metal::clamp(long(value), least, least + count - 1);
  __builtin_memcpy(place, &saturated, texture->bytes);
}

template <class T> Vector<T, 4> read_texel(const Texture* texture, uint x, uint y, uint slice) {
  const char* place = texel_at(texture, x, y, slice);
  Vector<T, 4> texel(0, 0, 0, 1);
  for (uint i = 0; i < texture->components; i++) {
    const double value = load_component(texture, place + i * texture->bytes);
    texel.lanes[i] = KindOf<T>::value == REAL ? T(value) : T(long(value));
  }
  return texel;
}

template <class T>
void write_texel(const Texture* texture, Vector<T, 4> texel, uint x, uint y, uint slice) {
  char* place = texel_at(texture, x, y, slice);
  for (uint i = 0; i < texture->components; i++)
    store_component(texture, place + i * texture->bytes, texel.lanes[i]);
}

// The texel that an address mode gives for `index`, or -1 for none.
static long addressed(metal::address mode, long index, long size) {
  const long period = mode == metal::address::mirrored_repeat ? 2 * size : size;
  const long wrapped = (index % period + period) % period;
  if (mode == metal::address::clamp_to_edge) return metal::clamp(index, 0l, size - 1);
  if (mode == metal::address::clamp_to_zero) return index == wrapped ? index : -1;
  return wrapped < size ? wrapped : period - 1 - wrapped;
}

template <class T>
Vector<T, 4> sample_texels(const Texture* texture, metal::sampler how, float2 at, uint slice) {
  const auto texel = [&](long x, long y) {
    x = addressed(how.across, x, texture->size[0]), y = addressed(how.down, y, texture->size[1]);
    if (x < 0 || y < 0) return Vector<T, 4>(0, 0, 0, texture->components < 4);
    return read_texel<T>(texture, x, y, slice);
  };
  if (!metal::all(metal::isfinite(at))) fail("a texture was sampled at NaN or infinity");
  if (how.units == metal::coord::normalized) at *= float2(texture->size[0], texture->size[1]);
  at = clamp(at, -1e9f, 1e9f);
  if (how.filtering == metal::filter::nearest) return texel(metal::floor(at.x), metal::floor(at.y));
  if (KindOf<T>::value != REAL) fail("integers cannot be filtered");
  // Hardware keeps 8 bits of the position between texels.
  const float2 corner = metal::floor(at - 0.5f);
  const float2 share = metal::rint((at - 0.5f - corner) * 256) / 256;
  float4 total = 0;
  for (int dy = 0; dy < 2; dy++)
    for (int dx = 0; dx < 2; dx++)
      if (const float weight = (dx ? share.x : 1 - share.x) * (dy ? share.y : 1 - share.y))
        total += weight * float4(texel(long(corner.x) + dx, long(corner.y) + dy));
  return Vector<T, 4>(total);
}

// A draw has one threadgroup for each pixel, and its attachments in the last textures.
const int FIRST_ATTACHMENT = 120;

// This pixel's `[[position]]`, if the triangle covers it.
static float4 rasterize(float4 a, float4 b, float4 c) {
  const float x = group.x + 0.5f, y = group.y + 0.5f;
  const float4 corners[] = {a, b, c, a};
  int turns = 0;
  for (int i = 0; i < 3; i++) {
    const float4 &from = corners[i], &to = corners[i + 1];
    if (!(from.w > 0 && from.z >= 0 && from.z <= from.w)) fail("a vertex is clipped");
    const float along = to.x / to.w - from.x / from.w, up = to.y / to.w - from.y / from.w;
    const float side = along * (1 - 2 * y / groups.y - from.y / from.w) -
                       up * (2 * x / groups.x - 1 - from.x / from.w);
    turns += (side > 0) - (side < 0);
  }
  if (metal::abs(turns) < 3) fail("the triangle does not cover the target");
  return float4(x, y, a.z / a.w, 1 / a.w);
}

template <class T, class Color> void attach(int number, Color color) {
  Vector<T, 4> texel = 0;
  __builtin_memcpy(texel.lanes, &color, sizeof color);
  write_texel((const Texture*)bound[2][FIRST_ATTACHMENT + number], texel, group.x, group.y, 0);
}
}  // namespace Gpu
