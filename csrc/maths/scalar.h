// The headers in this folder hold the per-row maths once for every back end. Each formula is a template
// over F, which is a float (one row) or a vector (one row per lane). This file supplies the float forms
// of the few functions that they call; a vector type brings its own.
#pragma once

#include <cfloat>
#include <cmath>

// Forced inlining would make a checking build take minutes.
#if defined(__OPTIMIZE__) && !defined(__SANITIZE_ADDRESS__)
#define MF_ALWAYS __attribute__((always_inline))
#else
#define MF_ALWAYS
#endif

#ifdef __CUDACC__
#define MF_INLINE __host__ __device__ __forceinline__
#else
#define MF_INLINE inline MF_ALWAYS
#endif

namespace mf {

constexpr float kInfinity = INFINITY;
constexpr float kLowest = -FLT_MAX;

MF_INLINE float select(bool flag, float yes, float no) { return flag ? yes : no; }
MF_INLINE float max(float a, float b) { return a > b ? a : b; }
MF_INLINE float min(float a, float b) { return a < b ? a : b; }
MF_INLINE float abs(float x) { return fabsf(x); }
MF_INLINE float sqrt(float x) { return sqrtf(x); }
MF_INLINE float exp(float x) { return expf(x); }
MF_INLINE float log(float x) { return logf(x); }
MF_INLINE float log1p(float x) { return log1pf(x); }

}  // namespace mf
