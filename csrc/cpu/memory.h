// Moving vectors to and from memory: three dtypes, any alignment, and never a byte past the end.
#pragma once

#include <algorithm>
#include <type_traits>

#include "../problem.h"
#include "vec.h"

namespace mf::MF_ISA {

enum class Bfloat16 : uint16_t {};
enum class Float16 : uint16_t {};
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

MF_INLINE Words widen(Halves bits) {
#if defined(MF_AVX512)
  return (Words)_mm512_cvtepu16_epi32((__m256i)bits);
#elif defined(MF_AVX2)
  return (Words)_mm256_cvtepu16_epi32((__m128i)bits);
#else
  return __builtin_convertvector(bits, Words);
#endif
}

MF_INLINE Halves narrow(Words bits) {
#if defined(MF_AVX512)
  return (Halves)_mm512_cvtepi32_epi16((__m512i)bits);
#elif defined(MF_AVX2)
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)bits),
                                  _mm256_extracti128_si256((__m256i)bits, 1));
#else
  return __builtin_convertvector(bits, Halves);
#endif
}

// How a dtype's bits become floats and back, rounding to nearest even.
template <class T>
struct Codec;

template <>
struct Codec<float> {
  using Bits = Floats;
  static MF_INLINE Vec decode(Bits bits) { return bits; }
  static MF_INLINE Bits encode(Vec x) { return x.v; }
};

template <>
struct Codec<Bfloat16> {
  using Bits = Halves;
  static MF_INLINE Vec decode(Bits bits) {
#if defined(MF_AVX512)
    const Words to_high_half = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
    return (Floats)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (__m512i)to_high_half,
                                                  _mm512_castsi256_si512((__m256i)bits));
#else
    return (Floats)(widen(bits) << 16);
#endif
  }
  static MF_INLINE Bits encode(Vec x) {
#if defined(MF_AVX512)
    if (__builtin_expect(__builtin_cpu_supports("avx512bf16"), 1)) {  // not worth a fourth build
      Bits rounded;
      asm volatile("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(x.v));
      return rounded;
    }
#endif
    Words bits = (Words)select(x == x, x, NAN).v;  // rounding could carry another NaN into zero
    return narrow((bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16);
  }
};

template <>
struct Codec<Float16> {
  using Bits = Halves;
#if defined(MF_AVX512)
  static MF_INLINE Vec decode(Bits bits) { return _mm512_cvtph_ps((__m256i)bits); }
  static MF_INLINE Bits encode(Vec x) { return (Bits)_mm512_cvtps_ph(x.v, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(MF_AVX2)
  static MF_INLINE Vec decode(Bits bits) { return _mm256_cvtph_ps((__m128i)bits); }
  static MF_INLINE Bits encode(Vec x) { return (Bits)_mm256_cvtps_ph(x.v, _MM_FROUND_TO_NEAREST_INT); }
#else
  static constexpr uint32_t kRebias = (127u - 15u) << 23;

  static MF_INLINE Vec decode(Bits half) {
    Words bits = widen(half);
    Ints size = (Ints)(bits & 0x7fffu);
    Words subnormal = (Words)(__builtin_convertvector(size, Floats) * 0x1p-24f);
    Words normal = ((Words)size << 13) + kRebias;
    Words result = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal + kRebias;
    return (Floats)(result | (bits & 0x8000u) << 16);
  }
  static MF_INLINE Bits encode(Vec x) {
    Vec size = abs(x);
    Words bits = (Words)size.v;
    Words subnormal = (Words)(size + 0.5f).v - 0x3f000000u;  // 0.5 has float16's smallest step
    Words normal = (bits - kRebias + 0xfffu + ((bits >> 13) & 1u)) >> 13;
    Words special = x == x ? Words{} + 0x7c00u : Words{} + 0x7e00u;
    Words result = size < 0x1p-14f ? subnormal : size < 65520.f ? normal : special;
    return narrow(result | ((Words)x.v >> 16 & 0x8000u));
  }
#endif
};

// A count of lanes is an int, or Whole where it is known to be all of them.
using Whole = std::integral_constant<int, kLanes>;

template <class T>
MF_INLINE Vec load(const T* from, Whole = {}) {
  typename Codec<T>::Bits bits;
  std::memcpy(&bits, from, sizeof bits);
  return Codec<T>::decode(bits);
}

template <class T>
MF_INLINE void store(T* to, Vec x, Whole = {}) {
  auto bits = Codec<T>::encode(x);
  std::memcpy(to, &bits, sizeof bits);
}

// A memcpy could write to anything, so the compiler would read every pointer and size again after it.
MF_INLINE void store(float* to, Vec x, Whole = {}) {
  typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = x.v;
}

// Two neighbouring vectors, in which any NaN has zeros for its low 16 bits.
template <class T>
MF_INLINE void store_pair(T* to, Vec a, Vec b) {
#if defined(MF_AVX2)
  if constexpr (std::is_same_v<T, Bfloat16>) {
    auto round = [](Words bits) MF_LAMBDA { return (__m256i)((bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16); };
    __m256i packed =
        _mm256_permute4x64_epi64(_mm256_packus_epi32(round((Words)a.v), round((Words)b.v)), 0xd8);
    return _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), packed);
  }
#endif
  store(to, a), store(to + kLanes, b);
}

#if defined(MF_AVX2)
// AVX2 masks 32 bits at a time, so 16-bit elements go in pairs and the last one goes alone.
MF_INLINE __m128i first_pairs(int n) { return _mm256_castsi256_si128((__m256i)first(n / 2)); }
#endif

// The first n lanes, n at least 1; the rest read as zero.
template <class T>
MF_INLINE Vec load(const T* from, int n) {
  using Bits = typename Codec<T>::Bits;
#if defined(MF_AVX512)
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps(first(n), from);
  else return Codec<T>::decode((Bits)_mm256_maskz_loadu_epi16(first(n), from));
#elif defined(MF_AVX2)
  if constexpr (sizeof(T) == 4) {
    return _mm256_maskload_ps(from, (__m256i)first(n));
  } else {
    Bits pairs = (Bits)_mm_maskload_epi32(reinterpret_cast<const int*>(from), first_pairs(n));
    Bits last = Bits{} + uint16_t(from[n - 1]);
    return Codec<T>::decode(Bits{1, 2, 3, 4, 5, 6, 7, 8} == uint16_t(n) ? last : pairs);
  }
#else
  using Lane = std::decay_t<decltype(Bits{}[0])>;
  auto lane = [&](int i) { return i < n ? Lane(from[i]) : Lane(0); };
  return Codec<T>::decode(Bits{lane(0), lane(1), lane(2), lane(3)});
#endif
}

template <class T>
MF_INLINE void store(T* to, Vec x, int n) {
  auto bits = Codec<T>::encode(x);
#if defined(MF_AVX512)
  if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(to, first(n), bits);
  else _mm256_mask_storeu_epi16(to, first(n), (__m256i)bits);
#elif defined(MF_AVX2)
  if constexpr (sizeof(T) == 4) {
    _mm256_maskstore_ps(to, (__m256i)first(n), bits);
  } else {
    _mm_maskstore_epi32(reinterpret_cast<int*>(to), first_pairs(n), (__m128i)bits);
    to[n - 1] = T(bits[n - 1]);
  }
#else
  for (int i = 0; i < kLanes; ++i)
    if (i < n) to[i] = T(bits[i]);
#endif
}

// x in the first n lanes and `fill` in the rest.
MF_INLINE Vec padded(Vec x, Whole, float) { return x; }
MF_INLINE Vec padded(Vec x, int n, float fill) { return select(first(n), x, fill); }

// Calls body(offset, lanes) for each vector of `size` elements.
template <class Body>
MF_INLINE void each_vector(int64_t size, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, Whole{});
  if (i < size) body(i, int(size - i));
}

// A whole vector whose first lanes were in the vector before it too.
struct Overlap {
  int repeated;

  MF_INLINE operator Whole() const { return {}; }
};

MF_INLINE Vec padded(Vec x, Overlap n, float fill) { return select(first(n.repeated), fill, x); }

MF_INLINE int lanes_in(int n) { return n; }
MF_INLINE int lanes_in(Overlap) { return kLanes; }

// As each_vector from `begin`, for a body that may safely see an element twice. The last vector then steps
// back to be whole, because before AVX-512 a masked store can take as long as ten plain ones.
template <class Body>
MF_INLINE void each_overlapping_vector(int64_t begin, int64_t size, Body body) {
  int64_t i = begin;
  for (; i + kLanes <= size; i += kLanes) body(i, Whole{});
  if (i == size) return;
  if (kLanes == 16 || size < kLanes) body(i, int(size - i));
  else body(size - kLanes, Overlap{int(i + kLanes - size)});
}

template <class Body>
MF_INLINE void each_overlapping_vector(int64_t size, Body body) {
  each_overlapping_vector(0, size, body);
}

template <class T>
MF_INLINE float load_one(const T* from) {
  return load(from, 1).v[0];
}

// Calls body with a value of the C++ type of `dtype`.
template <class Body>
MF_INLINE void with_type(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::kFloat32: return body(float{});
    case Dtype::kBfloat16: return body(Bfloat16{});
    case Dtype::kFloat16: return body(Float16{});
  }
}

template <class T>
MF_INLINE T* row_of(const Matrix& matrix, int64_t row) {
  return static_cast<T*>(matrix.data) + row * matrix.stride;
}

template <class From, class To>
MF_INLINE void convert(const From* from, To* to, int64_t size) {
  each_overlapping_vector(size, [&](int64_t i, auto n) MF_LAMBDA { store(to + i, load(from + i, n), n); });
}

inline void read(const Matrix& matrix, int64_t row, int64_t begin, int64_t size, float* to) {
  with_type(matrix.dtype, [&](auto t) { convert(row_of<decltype(t)>(matrix, row) + begin, to, size); });
}

inline void write(const Matrix& matrix, int64_t row, int64_t begin, int64_t size, const float* from) {
  with_type(matrix.dtype, [&](auto t) { convert(from, row_of<decltype(t)>(matrix, row) + begin, size); });
}

inline void clear(const Matrix& matrix, int64_t row, int64_t size) {
  if (matrix)
    with_type(matrix.dtype, [&](auto t) { std::fill_n(row_of<decltype(t)>(matrix, row), size, t); });
}

}  // namespace mf::MF_ISA
