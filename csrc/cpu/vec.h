// Vec: the floats of one register. Arithmetic is the compiler's vector extension, the same for every
// instruction set; intrinsics appear only where it has no good form.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include "../maths/scalar.h"

#define MF_LAMBDA MF_ALWAYS

namespace mf::MF_ISA {

#if defined(MF_AVX512)
constexpr int kLanes = 16;
#elif defined(MF_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

struct Vec {
  Floats v;

  Vec() = default;
  MF_INLINE Vec(Floats lanes) : v(lanes) {}
  MF_INLINE Vec(float x) : v(x - Floats{}) {}
};

MF_INLINE Vec operator+(Vec a, Vec b) { return a.v + b.v; }
MF_INLINE Vec operator-(Vec a, Vec b) { return a.v - b.v; }
MF_INLINE Vec operator*(Vec a, Vec b) { return a.v * b.v; }
MF_INLINE Vec operator/(Vec a, Vec b) { return a.v / b.v; }
MF_INLINE Vec operator-(Vec a) { return -a.v; }
MF_INLINE void operator+=(Vec& a, Vec b) { a.v += b.v; }
MF_INLINE Vec abs(Vec a) { return (Floats)((Words)a.v & 0x7fffffffu); }

// Stores one float, where `x.v[lane] = value` would load and store the whole vector.
MF_INLINE void set_lane(Vec& x, int lane, float value) { reinterpret_cast<float*>(&x)[lane] = value; }

#if defined(MF_AVX512)
using Flags = __mmask16;
MF_INLINE Flags operator<(Vec a, Vec b) { return _mm512_cmp_ps_mask(a.v, b.v, _CMP_LT_OQ); }
MF_INLINE Flags operator==(Vec a, Vec b) { return _mm512_cmp_ps_mask(a.v, b.v, _CMP_EQ_OQ); }
MF_INLINE Vec select(Flags flags, Vec yes, Vec no) { return _mm512_mask_blend_ps(flags, no.v, yes.v); }
MF_INLINE Flags first(int n) { return (1u << n) - 1; }
MF_INLINE uint32_t bits_of(Flags flags) { return flags; }
#else
using Flags = Ints;
MF_INLINE Flags operator<(Vec a, Vec b) { return a.v < b.v; }
MF_INLINE Flags operator==(Vec a, Vec b) { return a.v == b.v; }
MF_INLINE Vec select(Flags flags, Vec yes, Vec no) { return flags ? yes.v : no.v; }
MF_INLINE Flags first(int n) {
  Ints lane;
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  return lane < n;
}
MF_INLINE uint32_t bits_of(Flags flags) {
#if defined(MF_AVX2)
  return _mm256_movemask_ps((__m256)flags);
#else
  return (flags[0] & 1) | (flags[1] & 2) | (flags[2] & 4) | (flags[3] & 8);
#endif
}
#endif

constexpr uint32_t kAllLanes = (1u << kLanes) - 1;

MF_INLINE bool any(Flags flags) { return bits_of(flags) != 0; }

// Both give b where either is NaN.
#if defined(MF_AVX512)
MF_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a.v, b.v); }
MF_INLINE Vec min(Vec a, Vec b) { return _mm512_min_ps(a.v, b.v); }
#elif defined(MF_AVX2)
MF_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a.v, b.v); }
MF_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a.v, b.v); }
#elif defined(__SSE2__)
MF_INLINE Vec max(Vec a, Vec b) { return _mm_max_ps(a.v, b.v); }
MF_INLINE Vec min(Vec a, Vec b) { return _mm_min_ps(a.v, b.v); }
#else
MF_INLINE Vec max(Vec a, Vec b) { return select(b < a, a, b); }
MF_INLINE Vec min(Vec a, Vec b) { return select(a < b, a, b); }
#endif

struct Add {
  static constexpr float kNeutral = 0.f;
  MF_INLINE Vec operator()(Vec a, Vec b) const { return a + b; }
};

struct Max {
  static constexpr float kNeutral = kLowest;
  MF_INLINE Vec operator()(Vec a, Vec b) const { return max(a, b); }
};

struct Min {
  MF_INLINE Vec operator()(Vec a, Vec b) const { return min(a, b); }
};

// Lane i of the result is lane Pick::of(i) of a's lanes followed by b's.
template <class Pick, int... kLane>
MF_INLINE Vec shuffle(Vec a, Vec b) {
  if constexpr (sizeof...(kLane) < kLanes) {
    return shuffle<Pick, kLane..., sizeof...(kLane)>(a, b);
  } else {
#if defined(__clang__)
    return __builtin_shufflevector(a.v, b.v, Pick::of(kLane)...);
#else
    return __builtin_shuffle(a.v, b.v, Ints{Pick::of(kLane)...});
#endif
  }
}

template <int kBit>
struct Partner {
  static constexpr int of(int lane) { return lane ^ kBit; }
};

// Reduces the lanes, and leaves the result in every one.
template <class Op, int kBit = kLanes / 2>
MF_INLINE Vec across(Vec a) {
  if constexpr (kBit == 0) return a;
  else return across<Op, kBit / 2>(Op()(a, shuffle<Partner<kBit>>(a, a)));
}

MF_INLINE float sum_of(Vec a) { return across<Add>(a).v[0]; }

// The two halves of a step that swaps the off-diagonal blocks of size kBit between two vectors.
template <int kBit>
struct LowBlocks {
  static constexpr int of(int lane) { return lane & kBit ? kLanes + (lane ^ kBit) : lane; }
};
template <int kBit>
struct HighBlocks {
  static constexpr int of(int lane) { return lane & kBit ? kLanes + lane : lane ^ kBit; }
};

// Interleaves two vectors within each group of four lanes, from lane kFrom of the group.
template <int kFrom>
struct Zip {
  static constexpr int of(int lane) { return (lane & 1) * kLanes + (lane & ~3) + kFrom + (lane & 3) / 2; }
};

template <int kBit = kLanes / 2>
MF_INLINE void transpose(Vec* square) {
  if constexpr (kBit >= 4) {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if (i & kBit) continue;
      Vec a = square[i], b = square[i + kBit];
      square[i] = shuffle<LowBlocks<kBit>>(a, b);
      square[i + kBit] = shuffle<HighBlocks<kBit>>(a, b);
    }
    transpose<kBit / 2>(square);
  } else {
#pragma GCC unroll 4
    for (int i = 0; i < kLanes; i += 4) {
      Vec* four = square + i;
      Vec a = shuffle<Zip<0>>(four[0], four[2]), b = shuffle<Zip<0>>(four[1], four[3]);
      Vec c = shuffle<Zip<2>>(four[0], four[2]), d = shuffle<Zip<2>>(four[1], four[3]);
      four[0] = shuffle<Zip<0>>(a, b), four[1] = shuffle<Zip<2>>(a, b);
      four[2] = shuffle<Zip<0>>(c, d), four[3] = shuffle<Zip<2>>(c, d);
    }
  }
}

// Lane i of the result reduces square[i], for a third of the work of reducing each alone.
template <class Op, int kBit = kLanes / 2>
MF_INLINE Vec across_each(const Vec* square) {
  Vec halved[kBit];
#pragma GCC unroll 8
  for (int i = 0; i < kBit; ++i) {
    Vec a = square[i], b = square[i + kBit];
    halved[i] = Op()(shuffle<LowBlocks<kBit>>(a, b), shuffle<HighBlocks<kBit>>(a, b));
  }
  if constexpr (kBit > 1) return across_each<Op, kBit / 2>(halved);
  else return halved[0];
}

// A sum of many vectors, kept in float64 so that its error does not grow with their number.
class Total {
  using Doubles = double __attribute__((vector_size(4 * kLanes)));
  using Half = float __attribute__((vector_size(2 * kLanes)));
  Doubles low_{}, high_{};

  // Intrinsics, because GCC takes wider vectors than a register through the stack.
  static MF_INLINE Doubles widen_low(Vec x) {
#if defined(MF_AVX512)
    return _mm512_cvtps_pd(_mm512_castps512_ps256(x.v));
#elif defined(MF_AVX2)
    return _mm256_cvtps_pd(_mm256_castps256_ps128(x.v));
#else
    return Doubles{x.v[0], x.v[1]};
#endif
  }

 public:
  MF_INLINE void operator+=(Vec x) {
    low_ += widen_low(x), high_ += widen_low(shuffle<Partner<kLanes / 2>>(x, x));
  }
  MF_INLINE Vec lanes() const {
    Half low = __builtin_convertvector(low_, Half), high = __builtin_convertvector(high_, Half);
#if defined(MF_AVX512)
    return _mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
#elif defined(MF_AVX2)
    return _mm256_set_m128(high, low);
#else
    return Floats{low[0], low[1], high[0], high[1]};
#endif
  }
  MF_INLINE double all() const {
    double all = 0;
    for (int i = 0; i < kLanes / 2; ++i) all += low_[i] + high_[i];
    return all;
  }
};

// Calls body(0) to body(kCount - 1), unrolled, so that arrays indexed by it stay in registers.
template <int kCount, class Body>
MF_INLINE void unrolled(Body body) {
#pragma GCC unroll 16
  for (int i = 0; i < kCount; ++i) body(i);
}

}  // namespace mf::MF_ISA
