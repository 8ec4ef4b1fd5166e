// exp and log on vectors, to a few units in the last place, with infinities and NaN as in libm.
#pragma once

#include "vec.h"

namespace mf::MF_ISA {

constexpr float kLog2e = 1.44269504f, kLn2 = 0.693147181f;

// 2^f on [0, 1]: the minimax polynomials that are exactly 1 at 0. Their relative errors are 9e-8 and 3e-6.
constexpr float kExp2[] = {1.f, 0.693151312f, 0.24016445f, 0.0557999134f, 0.00901702996f, 0.00186713021f};
constexpr float kRoughExp2[] = {1.f, 0.693044845f, 0.241280204f, 0.0522424753f, 0.0134266837f};

// 2^floor(t) * fraction_power(t - floor(t)), for t = x / ln 2.
template <class Power>
MF_INLINE Vec exp_by(Vec x, const Power& fraction_power) {
  Vec t = x * kLog2e;
#if defined(MF_AVX512)
  Vec fraction = _mm512_reduce_ps(t.v, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_scalef_ps(fraction_power(fraction).v, t.v);
#else
  t = min(128.f, max(-127.f, t));  // the ends give the exponent fields of 0 and of infinity
#if defined(MF_AVX2)
  Vec whole = _mm256_floor_ps(t.v);
#else
  Vec whole = (t + 12582912.f) - 12582912.f;  // 1.5 * 2^23 has no bits for a fraction
  whole = whole - select(t < whole, 1.f, 0.f);
#endif
  Words exponent = (Words)(whole + (8388608.f + 127.f)).v << 23;
  return fraction_power(t - whole) * (Floats)exponent;
#endif
}

// scale * exp(x). The scale goes into the polynomial, which saves a multiplication for each vector.
template <const auto& kCoefficients>
class ScaledExp {
  static constexpr int kTerms = sizeof kCoefficients / sizeof(float);
  Vec terms_[kTerms];

 public:
  MF_INLINE explicit ScaledExp(Vec scale) {
#pragma GCC unroll 8
    for (int i = 0; i < kTerms; ++i) terms_[i] = scale * kCoefficients[i];
  }
  MF_INLINE Vec operator()(Vec x) const {
    return exp_by(x, [&](Vec fraction) MF_LAMBDA {
      Vec power = terms_[kTerms - 1];
#pragma GCC unroll 8
      for (int i = kTerms - 2; i >= 0; --i) power = power * fraction + terms_[i];
      return power;
    });
  }
};

MF_INLINE Vec exp(Vec x) { return ScaledExp<kExp2>(1.f)(x); }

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

}  // namespace mf::MF_ISA
