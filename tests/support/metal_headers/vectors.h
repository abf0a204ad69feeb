// Metal's vectors and maths, for both checking and running. Operations are friends of one vector
// type, so a scalar operand is broadcast but a vector is never converted. msl.py turns a swizzle
// such as `.xyz` into a call.
#pragma once

#define __METAL_VERSION__ 320
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;

namespace Gpu {
template <bool, class T = int> struct Only {};
template <class T> struct Only<true, T> { typedef T type; };
template <class T> using Exactly = typename Only<true, T>::type;

enum Kind { OTHER, BOOLEAN, INTEGER, REAL };
template <class T> struct KindOf { static constexpr Kind value = OTHER; };
#define KIND_OF(T, kind) template <> struct KindOf<T> { static constexpr Kind value = kind; };
KIND_OF(bool, BOOLEAN) KIND_OF(half, REAL) KIND_OF(float, REAL)
KIND_OF(char, INTEGER) KIND_OF(short, INTEGER) KIND_OF(int, INTEGER) KIND_OF(long, INTEGER)
KIND_OF(uchar, INTEGER) KIND_OF(ushort, INTEGER) KIND_OF(uint, INTEGER) KIND_OF(ulong, INTEGER)
template <class T> using Scalar = typename Only<KindOf<T>::value != OTHER, T>::type;
template <class T> using Integer = typename Only<KindOf<T>::value == INTEGER, T>::type;
template <class T> using Real = typename Only<KindOf<T>::value == REAL, T>::type;
template <class S, class T>
using Broadcasts =
    typename Only<KindOf<S>::value != OTHER && KindOf<S>::value <= KindOf<T>::value>::type;
}  // namespace Gpu

namespace metal {
template <class T> Gpu::Scalar<T> min(T a, T b) { return b < a || a != a ? b : a; }  // drops NaN
template <class T> Gpu::Scalar<T> max(T a, T b) { return a < b || a != a ? b : a; }
template <class T> Gpu::Scalar<T> clamp(T a, T low, T high) { return min(max(a, low), high); }
template <class T> Gpu::Scalar<T> select(T no, T yes, bool which) { return which ? yes : no; }
template <class T> Gpu::Real<T> saturate(T a) { return clamp(a, T(0), T(1)); }
template <class T> Gpu::Real<T> mix(T a, T b, T share) { return a + (b - a) * share; }
template <class T> Gpu::Integer<T> abs(T a) { return a < 0 ? -a : a; }
template <class T> Gpu::Integer<T> popcount(T a) {
  return __builtin_popcountl(ulong(a) << (64 - 8 * sizeof a));
}
template <class T, class = Gpu::Real<T>> bool isnan(T a) { return a != a; }
template <class T, class = Gpu::Real<T>> bool isinf(T a) { return __builtin_isinf(float(a)); }
template <class T, class = Gpu::Real<T>> bool isfinite(T a) { return !isnan(a) && !isinf(a); }
inline float abs(float a) { return __builtin_fabsf(a); }
inline half abs(half a) { return __builtin_fabsf(a); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline half fma(half a, half b, half c) { return __builtin_fma(double(a), double(b), double(c)); }
inline bool any(bool a) { return a; }
inline bool all(bool a) { return a; }
}  // namespace metal

namespace Gpu {
template <class T, int N> struct Lanes;
template <class T> struct Lanes<T, 2> {
  union { T lanes[2]; struct { T x, y; }; struct { T r, g; }; };
};
template <class T> struct Lanes<T, 3> {
  union { T lanes[3]; struct { T x, y, z; }; struct { T r, g, b; }; };
};
template <class T> struct Lanes<T, 4> {
  union { T lanes[4]; struct { T x, y, z, w; }; struct { T r, g, b, a; }; };
};

template <class T, int N> struct Vector;
template <class V> struct Packed;
template <class T, int... I> struct Swizzled;
template <class Part> struct Width { static constexpr int value = 1; };
template <class T, int N> struct Width<Vector<T, N>> { static constexpr int value = N; };
template <class V> struct Width<Packed<V>> : Width<V> {};

// A GPU gives any result for these, where a CPU would trap.
template <class T> T quotient(T a, T b) {
  if constexpr (KindOf<T>::value == INTEGER)
    if (b == 0 || (T(-1) < 0 && b == T(-1))) return b ? T(0 - a) : T(0x7f7f7f7f);
  return a / b;
}
template <class T> T modulo(T a, T b) { return a - Integer<T>(quotient(a, b)) * b; }

#define EACH_LANE(Result, lane)                      \
  Result result;                                     \
  for (int i = 0; i < N; i++) result.lanes[i] = lane; \
  return result;
#define ARITHMETIC(op, allowed, lane)                                            \
  friend Vector operator op(Vector a, Vector b) {                                \
    static_assert(allowed, "these vectors have no operator " #op);               \
    EACH_LANE(Vector, lane)                                                      \
  }                                                                              \
  void operator op##=(Vector b) { *this = *this op b; }
#define COMPARISON(op) \
  friend Mask operator op(Vector a, Vector b) { EACH_LANE(Mask, a.lanes[i] op b.lanes[i]) }
// The count may be of any integer type, and only its low bits are used.
#define SHIFT(op)                                                                \
  template <class S> Vector operator op(Vector<S, N> b) const {                  \
    EACH_LANE(Vector, Integer<T>(this->lanes[i]) op (b.lanes[i] & (8 * sizeof(T) - 1))) \
  }                                                                              \
  template <class S, class = Integer<S>> Vector operator op(S b) const {         \
    return *this op Vector<S, N>(b);                                             \
  }                                                                              \
  template <class S> void operator op##=(S b) { *this = *this op b; }
#define SWIZZLES                                                                 \
  template <int... I> Vector<T, sizeof...(I)> swizzle() const {                  \
    static_assert(((I < N) && ...), "no such lane");                             \
    const auto checked = *this;                                                  \
    return {checked.lanes[I]...};                                                \
  }                                                                              \
  template <int... I> Swizzled<T, I...> swizzled() {                             \
    static_assert(((I < N) && ...), "no such lane");                             \
    return {this->lanes};                                                        \
  }
#define OF_TWO(name) \
  friend Vector name(Vector a, Vector b) { EACH_LANE(Vector, metal::name(a.lanes[i], b.lanes[i])) }
#define OF_THREE(name, Third)                                                    \
  friend Vector name(Vector a, Vector b, Third c) {                              \
    EACH_LANE(Vector, metal::name(a.lanes[i], b.lanes[i], c.lanes[i]))           \
  }

template <class T, int N> struct alignas((N == 3 ? 4 : N) * sizeof(T)) Vector : Lanes<T, N> {
  typedef T Lane;
  typedef Vector<bool, N> Mask;
  static constexpr Kind KIND = KindOf<T>::value;

  Vector() = default;
  COPYING(Vector)
  template <class S, Broadcasts<S, T> = 0> Vector(S all) {
    for (int i = 0; i < N; i++) this->lanes[i] = T(all);
  }
  template <class S, typename Only<(KindOf<S>::value > KIND), long>::type = 0>
  explicit Vector(S all) : Vector(T(all)) {}
  template <class S> explicit Vector(Vector<S, N> other) {
    for (int i = 0; i < N; i++) this->lanes[i] = T(other.lanes[i]);
  }
  template <class S, typename Only<!__is_same(S, T)>::type = 0>
  explicit Vector(Packed<Vector<S, N>> other) : Vector(Vector<S, N>(other)) {}
  template <class A, class B, class... More> Vector(A a, B b, More... more) {
    constexpr int given = ((Width<A>::value + Width<B>::value) + ... + Width<More>::value);
    static_assert(given == N, "wrong number of lanes");
    T* next = this->lanes;
    put(next, a), put(next, b), (put(next, more), ...);
  }

  T& operator[](int i) { return this->lanes[i]; }
  T operator[](int i) const { return this->lanes[i]; }
  SWIZZLES

  ARITHMETIC(+, KIND != BOOLEAN, a.lanes[i] + b.lanes[i])
  ARITHMETIC(-, KIND != BOOLEAN, a.lanes[i] - b.lanes[i])
  ARITHMETIC(*, KIND != BOOLEAN, a.lanes[i] * b.lanes[i])
  ARITHMETIC(/, KIND != BOOLEAN, quotient(a.lanes[i], b.lanes[i]))
  ARITHMETIC(%, KIND == INTEGER, modulo(a.lanes[i], b.lanes[i]))
  ARITHMETIC(&, KIND != REAL, a.lanes[i] & b.lanes[i])
  ARITHMETIC(|, KIND != REAL, a.lanes[i] | b.lanes[i])
  ARITHMETIC(^, KIND != REAL, a.lanes[i] ^ b.lanes[i])
  SHIFT(<<) SHIFT(>>)
  COMPARISON(==) COMPARISON(!=) COMPARISON(<) COMPARISON(<=) COMPARISON(>) COMPARISON(>=)
  COMPARISON(&&) COMPARISON(||)
  friend Vector operator-(Vector a) { EACH_LANE(Vector, -a.lanes[i]) }
  friend Vector operator~(Vector a) { EACH_LANE(Vector, ~Integer<T>(a.lanes[i])) }
  friend Mask operator!(Vector a) { EACH_LANE(Mask, !a.lanes[i]) }
  OF_TWO(min) OF_TWO(max)
  OF_THREE(clamp, Vector) OF_THREE(fma, Vector) OF_THREE(mix, Vector) OF_THREE(select, Mask)

  template <class S, class = Scalar<S>> static void put(T*& next, S part) { *next++ = T(part); }
  template <int M> static void put(T*& next, Vector<T, M> part) {
    for (int i = 0; i < M; i++) *next++ = part.lanes[i];
  }
  template <int M> static void put(T*& next, Packed<Vector<T, M>> part) {
    put(next, Vector<T, M>(part));
  }
};

// Aligned only as its lanes are. It has the operations of V, which it converts to.
template <class V> struct Packed : Lanes<typename V::Lane, Width<V>::value> {
  typedef typename V::Lane T;
  static constexpr int N = Width<V>::value;

  Packed() = default;
  COPYING(Packed)
  Packed(V other) {
    for (int i = 0; i < N; i++) this->lanes[i] = other.lanes[i];
  }
  template <class A, class... More, class = Scalar<A>>
  explicit Packed(A first, More... more) : Packed(V(first, more...)) {}
  operator V() const {
    const Packed checked = *this;
    EACH_LANE(V, checked.lanes[i])
  }
  T& operator[](int i) { return this->lanes[i]; }
  T operator[](int i) const { return this->lanes[i]; }
  SWIZZLES
};

template <class T, int... I> struct Swizzled {
  typedef Vector<T, sizeof...(I)> V;
  static_assert(((1 << I) + ...) == ((1 << I) | ...), "a lane is assigned twice");
  T* lanes;

  void operator=(V value) {
    int next = 0;
    ((lanes[I] = value.lanes[next++]), ...);
  }
#define UPDATE(op) void operator op##=(V value) { *this = V(lanes[I]...) op value; }
  UPDATE(+) UPDATE(-) UPDATE(*) UPDATE(/) UPDATE(&) UPDATE(|) UPDATE(^)
};
}  // namespace Gpu

#define VECTOR_OF(T, N) \
  typedef Gpu::Vector<T, N> T##N; typedef Gpu::Packed<T##N> packed_##T##N;
#define VECTORS(T) VECTOR_OF(T, 2) VECTOR_OF(T, 3) VECTOR_OF(T, 4)
VECTORS(bool) VECTORS(char) VECTORS(uchar) VECTORS(short) VECTORS(ushort) VECTORS(int)
VECTORS(uint) VECTORS(long) VECTORS(ulong) VECTORS(half) VECTORS(float)

template <class To, class From> To as_type(From from) {
  static_assert(sizeof(To) == sizeof(From), "as_type changes no size");
  To to;
  __builtin_memcpy((void*)&to, (const void*)&from, sizeof to);
  return to;
}

namespace metal {
template <class T, int N> using vec = Gpu::Vector<T, N>;

#define ON_VECTORS(name, Lane)                                                   \
  template <class T, int N> vec<Lane, N> name(vec<T, N> a) {                     \
    typedef vec<Lane, N> Result;                                                 \
    EACH_LANE(Result, name(a.lanes[i]))                                          \
  }
ON_VECTORS(abs, T) ON_VECTORS(popcount, T) ON_VECTORS(saturate, T)
ON_VECTORS(isnan, bool) ON_VECTORS(isinf, bool) ON_VECTORS(isfinite, bool)

template <int N> bool any(vec<bool, N> a) { return a.x || a.y || a[N - 2] || a[N - 1]; }
template <int N> bool all(vec<bool, N> a) { return !any(!a); }
template <class T, int N> Gpu::Real<T> dot(vec<T, N> a, Gpu::Exactly<vec<T, N>> b) {
  T total = a.x * b.x;
  for (int i = 1; i < N; i++) total += a[i] * b[i];
  return total;
}

// `precise` has these for floats alone.
#define UNARY(name)                                                              \
  template <class T> Gpu::Real<T> name(T a) { return __builtin_##name##f(a); }   \
  ON_VECTORS(name, T)                                                            \
  namespace precise {                                                            \
  inline float name(float a) { return metal::name(a); }                          \
  template <int N> vec<float, N> name(vec<float, N> a) { return metal::name(a); } \
  }
#define BINARY_ON_VECTORS(name, T, ...)                                          \
  template <__VA_ARGS__> vec<T, N> name(vec<T, N> a, Gpu::Exactly<vec<T, N>> b) { \
    EACH_LANE(decltype(a), name(a.lanes[i], b.lanes[i]))                         \
  }
#define BINARY(name)                                                             \
  template <class T> Gpu::Real<T> name(T a, T b) { return __builtin_##name##f(a, b); } \
  BINARY_ON_VECTORS(name, T, class T, int N)                                     \
  namespace precise {                                                            \
  inline float name(float a, float b) { return metal::name(a, b); }              \
  BINARY_ON_VECTORS(name, float, int N)                                          \
  }
UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(round) UNARY(fabs) UNARY(sqrt)
UNARY(exp) UNARY(exp2) UNARY(log) UNARY(log2) UNARY(log10)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
BINARY(pow) BINARY(atan2) BINARY(fmod) BINARY(fmin) BINARY(fmax) BINARY(copysign)
}  // namespace metal
