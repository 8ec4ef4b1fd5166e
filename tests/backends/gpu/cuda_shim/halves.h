// CUDA's 16-bit floats, as far as the kernels use them, so that the emulator needs no toolkit.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

struct __half {
  _Float16 value;

  __half() = default;
  explicit __half(float x) : value(_Float16(x)) {}
  explicit operator float() const { return value; }
};

struct __nv_bfloat16 {
  uint16_t bits;

  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float x) {
    uint32_t all = std::bit_cast<uint32_t>(x);
    bits = std::isnan(x) ? 0x7fff : (all + 0x7fff + (all >> 16 & 1)) >> 16;  // to the nearest, ties to even
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

template <class T>
struct Pair {
  T x, y;
};

using float2 = Pair<float>;
using __half2 = Pair<__half>;
using __nv_bfloat162 = Pair<__nv_bfloat16>;

inline float2 __half22float2(__half2 pair) { return {float(pair.x), float(pair.y)}; }
inline __half2 __floats2half2_rn(float x, float y) { return {__half(x), __half(y)}; }
inline __nv_bfloat162 __floats2bfloat162_rn(float x, float y) { return {__nv_bfloat16(x), __nv_bfloat16(y)}; }

template <class T>
Pair<T> __hmax2(Pair<T> a, Pair<T> b) {
  return {T(fmaxf(float(a.x), float(b.x))), T(fmaxf(float(a.y), float(b.y)))};
}
