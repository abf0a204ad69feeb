// The types of Metal's textures and samplers. What holds the texels is left to `Gpu::Texture`.
#pragma once

namespace metal {
enum class access { sample, read, write, read_write };
enum class coord { normalized, pixel };
enum class filter { nearest, linear };
enum class address { clamp_to_edge, clamp_to_zero, repeat, mirrored_repeat };
enum class s_address { clamp_to_edge, clamp_to_zero, repeat, mirrored_repeat };
enum class t_address { clamp_to_edge, clamp_to_zero, repeat, mirrored_repeat };

struct sampler {
  coord units = coord::normalized;
  filter filtering = filter::nearest;
  address across = address::clamp_to_edge, down = address::clamp_to_edge;

  template <class... Options> constexpr sampler(Options... options) {
    (set(options), ...);
    const bool repeats = across >= address::repeat || down >= address::repeat;
    if (units == coord::pixel && repeats) pixel_coordinates_must_clamp();
  }
  constexpr void set(coord option) { units = option; }
  constexpr void set(filter option) { filtering = option; }
  constexpr void set(address option) { across = down = option; }
  constexpr void set(s_address option) { across = address(option); }
  constexpr void set(t_address option) { down = address(option); }
  static void pixel_coordinates_must_clamp();  // not constexpr, so a call does not compile
};

struct level {
  explicit level(float) {}
};
}  // namespace metal

namespace Gpu {
struct Texture;
uint extent(const Texture*, int axis);
template <class T> Vector<T, 4> read_texel(const Texture*, uint x, uint y, uint slice);
template <class T> void write_texel(const Texture*, Vector<T, 4>, uint x, uint y, uint slice);
template <class T> Vector<T, 4> sample_texels(const Texture*, metal::sampler, float2, uint slice);

// `Slice` is one `uint` for an array of textures, and nothing for a single one.
template <class T, metal::access A, class... Slice> struct TextureOf {
  static_assert(sizeof(T) == 2 || sizeof(T) == 4, "a texture's type has 16 or 32 bits");
  typedef Vector<T, 4> Texel;
  const Texture* bound;

  uint get_width() const { return extent(bound, 0); }
  uint get_height() const { return extent(bound, 1); }
  Texel read(uint2 at, Slice... slice) const {
    static_assert(A != metal::access::write, "the texture is write-only");
    return read_texel<T>(bound, at.x, at.y, (slice + ... + 0));
  }
  void write(Texel texel, uint2 at, Slice... slice) const {
    static_assert(A >= metal::access::write, "the texture is read-only");
    write_texel<T>(bound, texel, at.x, at.y, (slice + ... + 0));
  }
  Texel read(ushort2 at, Slice... slice) const { return read(uint2(at), slice...); }
  void write(Texel texel, ushort2 at, Slice... slice) const { write(texel, uint2(at), slice...); }
  Texel sample(metal::sampler how, float2 at, Slice... slice) const {
    static_assert(A == metal::access::sample, "sampling needs access::sample");
    return sample_texels<T>(bound, how, at, (slice + ... + 0));
  }
  Texel sample(metal::sampler how, float2 at, Slice... slice, metal::level) const {
    return sample(how, at, slice...);
  }
  void fence() const { static_assert(A == metal::access::read_write, "nothing to order"); }
};
}  // namespace Gpu

namespace metal {
template <class T, access A = access::sample> struct texture2d : Gpu::TextureOf<T, A> {};
template <class T, access A = access::sample> struct texture2d_array : Gpu::TextureOf<T, A, uint> {
  uint get_array_size() const { return Gpu::extent(this->bound, 2); }
};
}  // namespace metal
