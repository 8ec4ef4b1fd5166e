// exp and log on vectors, to a few units in the last place, with infinities and NaN as in libm.
#pragma once

#include "vec.h"

namespace mf::MF_ISA {

constexpr float kLog2e = 1.44269504f, kLn2 = 0.693147181f;

// 2^f on [0, 1]: the minimax polynomial that is exactly 1 at 0. Its relative error is 9e-8.
MF_INLINE Vec exp2_of_fraction(Vec f) {
  Vec tail = 0.0557999134f + f * (0.00901702996f + f * 0.00186713021f);
  return 1.f + f * (0.693151312f + f * (0.24016445f + f * tail));
}

// For t up to 128.
MF_INLINE Vec exp2(Vec t) {
#if defined(MF_AVX512)
  Vec fraction = _mm512_reduce_ps(t.v, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_scalef_ps(exp2_of_fraction(fraction).v, t.v);
#else
  t = max(-127.f, t);  // -127 and 128 give the exponent fields of 0 and of infinity
#if defined(MF_AVX2)
  Vec whole = _mm256_floor_ps(t.v);
#else
  Vec whole = (t + 12582912.f) - 12582912.f;  // 1.5 * 2^23 has no bits for a fraction
  whole = whole - select(t < whole, 1.f, 0.f);
#endif
  Words exponent = (Words)(whole + (8388608.f + 127.f)).v << 23;
  return exp2_of_fraction(t - whole) * (Floats)exponent;
#endif
}

MF_INLINE Vec exp(Vec x) { return exp2(min(128.f, x * kLog2e)); }

// exp(x - largest), which needs no guard against overflow.
MF_INLINE Vec exp_below(Vec x, Vec largest) { return exp2((x - largest) * kLog2e); }

// For x in [-0.5, 1], by the series ln(1 + x) = 2 atanh(x / (2 + x)).
MF_INLINE Vec log1p(Vec x) {
  Vec t = x / (2.f + x), u = t * t;
  Vec tail = 2.f / 7 + u * (2.f / 9 + u * (2.f / 11 + u * (2.f / 13)));
  return t * (2.f + u * (2.f / 3 + u * (2.f / 5 + u * tail)));
}

// For 0, NaN and normal positive numbers.
MF_INLINE Vec log(Vec x) {
  Ints exponent = (Ints)((Words)x.v - 0x3f3504f3u) >> 23;  // leaves a mantissa between 0.707 and 1.414
  Vec mantissa = (Floats)((Words)x.v - ((Words)exponent << 23));
  Vec result = Vec(__builtin_convertvector(exponent, Floats)) * kLn2 + log1p(mantissa - 1.f);
  return select(0.f < x, result, x - kInfinity);
}

// The sum of the logarithms of up to 2^23 normal positive numbers, for one logarithm in all: it multiplies
// their mantissas and adds their exponents.
class SumOfLogs {
  Vec mantissa_ = 1.f;
  Ints exponent_{};

 public:
  MF_INLINE void add(Vec x) {
    Words product = (Words)(mantissa_ * x).v;
    exponent_ += (Ints)(product >> 23) - 127;
    mantissa_ = (Floats)((product & 0x007fffffu) | 0x3f800000u);
  }
  MF_INLINE Vec sum() const {
    return Vec(__builtin_convertvector(exponent_, Floats)) * kLn2 + log(mantissa_);
  }
};

}  // namespace mf::MF_ISA
