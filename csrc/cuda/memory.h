// Reading and writing rows: three dtypes, any alignment, and never a byte outside the row.
#pragma once

#include "group.h"

namespace mf::gpu {

constexpr int kVectorBytes = 16, kLineBytes = 128, kWords = 4;

// How a 32-bit word holds elements of a dtype. `larger` passes over a NaN.
template <class T>
struct Codec;

template <>
struct Codec<float> {
  static constexpr uint32_t kMinusInfinity = 0xff800000;
  static MF_DEVICE void decode(uint32_t word, float* x) { x[0] = bits_as<float>(word); }
  static MF_DEVICE uint32_t encode(const float* x) { return bits_as<uint32_t>(x[0]); }
  static MF_DEVICE uint32_t larger(uint32_t a, uint32_t b) {
    return bits_as<uint32_t>(fmaxf(bits_as<float>(a), bits_as<float>(b)));
  }
};

template <>
struct Codec<__nv_bfloat16> {
  static constexpr uint32_t kMinusInfinity = 0xff80ff80;
  static MF_DEVICE void decode(uint32_t word, float* x) {
    x[0] = bits_as<float>(word << 16), x[1] = bits_as<float>(word & 0xffff0000);
  }
  static MF_DEVICE uint32_t encode(const float* x) {
    return bits_as<uint32_t>(__floats2bfloat162_rn(x[0], x[1]));
  }
  static MF_DEVICE uint32_t larger(uint32_t a, uint32_t b) {
    return bits_as<uint32_t>(__hmax2(bits_as<__nv_bfloat162>(a), bits_as<__nv_bfloat162>(b)));
  }
};

template <>
struct Codec<__half> {
  static constexpr uint32_t kMinusInfinity = 0xfc00fc00;
  static MF_DEVICE void decode(uint32_t word, float* x) {
    float2 pair = __half22float2(bits_as<__half2>(word));
    x[0] = pair.x, x[1] = pair.y;
  }
  static MF_DEVICE uint32_t encode(const float* x) {
    return bits_as<uint32_t>(__floats2half2_rn(x[0], x[1]));
  }
  static MF_DEVICE uint32_t larger(uint32_t a, uint32_t b) {
    return bits_as<uint32_t>(__hmax2(bits_as<__half2>(a), bits_as<__half2>(b)));
  }
};

// Calls body(T{}) on the host, to pick a kernel.
template <class Body>
void with_type(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::kFloat32: return body(float{});
    case Dtype::kBfloat16: return body(__nv_bfloat16{});
    case Dtype::kFloat16: return body(__half{});
  }
}

template <class T>
MF_DEVICE T* row_of(const Matrix& matrix, int64_t row) {
  return static_cast<T*>(matrix.data) + row * matrix.stride;
}

// One element of an input.
template <class T>
MF_DEVICE float load(const T* from) {
  return float(__ldg(from));
}

// One element, where the dtype is not worth a kernel of its own.
MF_DEVICE float read(const Matrix& matrix, int64_t row, int i) {
  if (matrix.dtype == Dtype::kFloat32) return row_of<float>(matrix, row)[i];
  uint16_t bits = row_of<uint16_t>(matrix, row)[i];
  return matrix.dtype == Dtype::kFloat16 ? float(bits_as<__half>(bits)) : float(bits_as<__nv_bfloat16>(bits));
}

MF_DEVICE void write(const Matrix& matrix, int64_t row, int i, float x) {
  if (matrix.dtype == Dtype::kFloat32) row_of<float>(matrix, row)[i] = x;
  else if (matrix.dtype == Dtype::kFloat16) row_of<__half>(matrix, row)[i] = __half(x);
  else row_of<__nv_bfloat16>(matrix, row)[i] = __nv_bfloat16(x);
}

// 16 bytes of a row.
template <class T>
struct Vector {
  static constexpr int kSize = kVectorBytes / sizeof(T), kPerWord = kSize / kWords;
  uint32_t words[kWords];

  static MF_DEVICE Vector load(const T* from) { return bits_as<Vector>(load_vector(from)); }

  MF_DEVICE Floats<kSize> decode() const {
    Floats<kSize> x;
#pragma unroll
    for (int i = 0; i < kWords; ++i) Codec<T>::decode(words[i], &x[i * kPerWord]);
    return x;
  }

  static MF_DEVICE void store(T* to, Floats<kSize> x) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kWords; ++i) vector.words[i] = Codec<T>::encode(&x[i * kPerWord]);
    store_vector(to, bits_as<uint4>(vector));
  }
};

// 16 bytes from any address, as the two aligned vectors that they lie across. Both must be within the row.
template <class T>
class Straddle {
  Vector<T> halves_[2];
  int offset_;  // in bytes

 public:
  static MF_DEVICE Straddle load(const T* from) {
    Straddle straddle;
    straddle.offset_ = reinterpret_cast<uintptr_t>(from) % kVectorBytes;
    from -= straddle.offset_ / sizeof(T);
#pragma unroll
    for (int i = 0; i < 2; ++i) straddle.halves_[i] = Vector<T>::load(from + i * Vector<T>::kSize);
    return straddle;
  }

  // A shift for each bit of the offset: registers cannot be indexed.
  MF_DEVICE Floats<Vector<T>::kSize> decode() const {
    uint32_t words[2 * kWords];
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i) words[i] = halves_[i / kWords].words[i % kWords];
#pragma unroll
    for (int i = 0; i < kWords + 2; ++i) words[i] = offset_ & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < kWords + 1; ++i) words[i] = offset_ & 4 ? words[i + 1] : words[i];
    Vector<T> vector;
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      vector.words[i] = sizeof(T) == 2 ? __funnelshift_r(words[i], words[i + 1], 8 * offset_) : words[i];
    return vector.decode();
  }
};

// Whether two rows reach a vector's boundary at the same element.
MF_DEVICE bool congruent(const void* a, const void* b) {
  return (reinterpret_cast<uintptr_t>(a) - reinterpret_cast<uintptr_t>(b)) % kVectorBytes == 0;
}

// A run of elements as a head, a body of aligned vectors and a tail. The head and the tail are its edges.
template <class T>
struct Cut {
  static constexpr int kSize = Vector<T>::kSize;
  int head, body, edges;  // in elements

  MF_DEVICE Cut(const T* data, int size, unsigned alignment = kVectorBytes)
      : head(min(size, int((-reinterpret_cast<uintptr_t>(data) & (alignment - 1)) / sizeof(T)))),
        body((size - head) & -kSize),
        edges(size - body) {}

  // Gives a vector at each end of the body to the edges, so that a straddle stays within the row.
  MF_DEVICE Cut inset() const {
    Cut cut = *this;
    int given = min(body, 2 * kSize);
    cut.head += given / 2, cut.body -= given, cut.edges += given;
    return cut;
  }

  MF_DEVICE int edge(int i) const { return i < head ? i : i + body; }

  template <class Body>
  MF_DEVICE void each_edge(Group group, Body visit) const {
#pragma unroll 1
    for (int i = group.lane; i < edges; i += group.lanes) visit(edge(i));
  }
};

// One lane's share of a run of elements, `depth` vectors at a time. The first are asked for as soon as it is
// made, so that they arrive while the row's label is looked up.
//
// They go straight to shared memory, where each thread has slots of its own: that takes no registers and no
// barrier. The kernel is launched with `depth` slots for each thread, and a thread has one Stream at a time.
template <class T>
class Stream {
  static constexpr int kSize = Vector<T>::kSize;
  int next_;  // the first element of this step's first slot
  int step_;  // elements between two steps
  T edge_;    // this lane's first

  MF_DEVICE int body_end() const { return cut_.head + cut_.body; }

  // Calls body(index of its first element, the slot) for each slot that this step fills.
  template <class Body>
  MF_DEVICE void each_slot(Body body) const {
    uint4* slot = shared_slots() + threadIdx.x;
    int end = min(body_end(), next_ + step_);
#pragma unroll 2
    for (int first = next_; first < end; first += group_.lanes * kSize, slot += blockDim.x) body(first, slot);
  }

  MF_DEVICE void fetch() const {
    each_slot([&](int first, uint4* slot) { start_copy(slot, data_ + first); });
  }

 protected:
  const T* data_;
  Cut<T> cut_;
  Group group_;

 public:
  // A group that is wide enough to take a long head at one go starts its body on a line of the cache.
  MF_DEVICE Stream(const T* data, int size, Group group, int depth)
      : data_(data), cut_(data, size, group.lanes >= kLineBytes ? kLineBytes : kVectorBytes), group_(group) {
    next_ = cut_.head + group.lane * kSize, step_ = depth * group.lanes * kSize;
    fetch();
    edge_ = group.lane < cut_.edges ? __ldg(data + cut_.edge(group.lane)) : T(0.f);
  }

  // Either this or `each_step` must be called, before the slots are used again.
  MF_DEVICE void skip() const { await_copies(); }

  // The last step stays in the slots.
  template <class Body>
  MF_DEVICE void each_step(Body body) {
#pragma unroll 1
    for (; await_copies(), body(), next_ + step_ < body_end(); fetch()) next_ += step_;
  }

  // After `each_step`, from its last step to its first. With one step, nothing is read again.
  template <class Body>
  MF_DEVICE void each_step_back(Body body) {
#pragma unroll 1
    for (; body(), next_ >= cut_.head + step_; fetch(), await_copies()) next_ -= step_;
  }

  // Calls body(index of its first element, its elements) for each vector of this step.
  template <class Body>
  MF_DEVICE void each_vector(Body body) const {
    each_slot([&](int first, const uint4* slot) { body(first, bits_as<Vector<T>>(*slot).decode()); });
  }

  // The same for each of this lane's elements outside the body.
  template <class Body>
  MF_DEVICE void each_edge(Body body) const {
#pragma unroll 1
    for (int i = group_.lane; i < cut_.edges; i += group_.lanes)
      body(cut_.edge(i), Floats<1>{i == group_.lane ? float(edge_) : load(data_ + cut_.edge(i))});
  }

  // Of this step's vectors. 16-bit elements are compared two at a time.
  MF_DEVICE float largest() const {
    using C = Codec<T>;
    uint32_t top = C::kMinusInfinity;
    each_slot([&](int, const uint4* slot) {
      uint4 words = *slot;
      top = C::larger(top, C::larger(C::larger(words.x, words.y), C::larger(words.z, words.w)));
    });
    float x[Vector<T>::kPerWord];
    C::decode(top, x);
    return fmaxf(x[0], x[Vector<T>::kPerWord - 1]);
  }
};

// Calls use(i, fetch(i)) for i = first, first + step, ... below `end`, with kBatch fetches in flight.
template <int kBatch, class Fetch, class Use>
MF_DEVICE void each_fetched(int first, int end, int step, Fetch fetch, Use use) {
#pragma unroll 1
  for (; (kBatch - 1) * step < end - first; first += kBatch * step) {
    decltype(fetch(0)) items[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) items[i] = fetch(first + i * step);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) use(first + i * step, items[i]);
  }
#pragma unroll 1
  for (; first < end; first += step) use(first, fetch(first));
}

// The same for a run that is seldom much longer than a batch: its last few are in flight together too.
template <int kBatch, class Fetch, class Use>
MF_DEVICE void each_of_few(int first, int end, Fetch fetch, Use use) {
#pragma unroll 1
  for (; first < end; first += kBatch) {
    decltype(fetch(0)) items[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) items[i] = fetch(min(first + i, end - 1));
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (first + i < end) use(first + i, items[i]);
  }
}

}  // namespace mf::gpu
