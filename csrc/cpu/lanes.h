// Tiles with one row in each lane. A class is then one vector, and nothing is reduced across lanes.
#pragma once

#include "batch.h"

namespace mf::MF_ISA {

// Up to kLanes neighbouring rows; those in `skipped` read as zeros.
struct Rows {
  int64_t first;
  int size;
  uint32_t skipped = 0;

  uint32_t live_lanes() const { return ((1u << size) - 1) & ~skipped; }
  bool live(int lane) const { return live_lanes() >> lane & 1; }
  bool all_live() const { return live_lanes() == kAllLanes; }
};

// out[i] = column `begin + i` of the rows. It writes kLanes vectors, of which those past `width` are zeros.
inline void read_square(const Matrix& matrix, Rows rows, int64_t begin, int width, Vec* out) {
  with_type(matrix.dtype, [&](auto t) MF_LAMBDA {
    const auto* corner = row_of<decltype(t)>(matrix, rows.first) + begin;
    if (width == kLanes && rows.all_live()) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) square[lane] = load(corner + lane * matrix.stride);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) out[i] = square[i];
      return;
    }
    for (int lane = 0; lane < kLanes; ++lane)
      out[lane] = rows.live(lane) ? load(corner + lane * matrix.stride, width) : 0.f;
    transpose(out);
  });
}

inline void write_square(const Matrix& matrix, Rows rows, int64_t begin, int width, const Vec* in) {
  with_type(matrix.dtype, [&](auto t) MF_LAMBDA {
    auto* corner = row_of<decltype(t)>(matrix, rows.first) + begin;
    int64_t stride = matrix.stride;
    if (width == kLanes && rows.all_live()) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = in[i];
      transpose(square);
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) store(corner + lane * stride, square[lane]);
      return;
    }
    Vec square[kLanes];
    for (int i = 0; i < kLanes; ++i) square[i] = i < width ? in[i] : 0.f;
    transpose(square);
    for (int lane = 0; lane < rows.size; ++lane)
      store(corner + lane * stride, rows.live(lane) ? square[lane] : 0.f, width);
  });
}

// Calls body(first class, classes) for each square.
template <class Body>
MF_INLINE void each_square(int64_t classes, Body body) {
  for (int64_t begin = 0; begin < classes; begin += kLanes)
    body(begin, int(std::min<int64_t>(kLanes, classes - begin)));
}

// Whole rows. `out` needs space for kLanes more vectors.
inline void read_rows(const Matrix& matrix, Rows rows, int64_t classes, Vec* out) {
  each_overlapping_vector(
      classes, [&](int64_t begin, auto n) { read_square(matrix, rows, begin, lanes_in(n), out + begin); });
}

// Adds up term(i) over [begin, end). A long sum is kept in float64.
template <class Term>
MF_INLINE Vec sum_over(int64_t begin, int64_t end, Term term) {
  Vec sum = 0.f;
  if (__builtin_expect(end - begin >= 16, 0)) {
    Total total;
    for (; begin + 8 <= end; begin += 8) {
      auto pair = [&](int i) MF_LAMBDA { return term(begin + i) + term(begin + i + 1); };
      total += (pair(0) + pair(2)) + (pair(4) + pair(6));
    }
    sum = total.lanes();
  }
  for (; begin < end; ++begin) sum += term(begin);
  return sum;
}

// The largest of some values in each lane, and the first class that has it.
struct LaneMax {
  Vec largest = kLowest;
  Ints place{};

  MF_INLINE void add(Ints here, Vec x) {
    place = largest.v < x.v ? here : place;
    largest = max(x, largest);
  }
};

struct LaneSoftmax {
  Vec shift, sum;
  Ints top;
};

// Replaces logits by e = exp(z - shift), and calls each(class, e).
template <class Each>
MF_INLINE LaneSoftmax exponentiate_lanes(Vec* logits, int64_t classes, Each each) {
  constexpr int64_t kRun = 64;  // summed in float32
  LaneMax peak;
  Ints here{};
  for (int64_t y = 0; y < classes; ++y, here += 1) peak.add(here, logits[y]);
  Total total;
  for (int64_t begin = 0;; begin += kRun) {
    Vec sum = 0.f;
    for (int64_t y = begin, end = std::min(begin + kRun, classes); y < end; ++y) {
      Vec e = logits[y] = exp_below(logits[y], peak.largest);
      sum += e;
      each(y, e);
    }
    if (begin + kRun >= classes) return {peak.largest, begin ? total.lanes() + sum : sum, peak.place};
    total += sum;
  }
}

// The targets of a tile. With neither labels nor soft targets, it only says that every row is live.
class TileTargets {
  const Target& target_;
  int64_t classes_;

 public:
  Rows rows;
  Ints labels{};
  Vec mass;

  MF_INLINE TileTargets(const Target& target, int64_t classes, int64_t first, int size)
      : target_(target), classes_(classes), rows{first, size} {
    mass = padded(1.f, size, 0.f);
    if (!target.labels) return;
    const Target own = target;
    uint32_t skipped = 0;
    for (int lane = 0; lane < size; ++lane) {
      int32_t label = label_of(own, first + lane, classes);
      reinterpret_cast<int32_t*>(&labels)[lane] = label;
      skipped |= uint32_t(label == kSkipped) << lane;
    }
    rows.skipped = skipped;
    if (target.weight) mass = per_row([&](int64_t row) { return mass_of(own, labels[row - first]); });
    else if (skipped) mass = select(counted(), 1.f, 0.f);
  }

  MF_INLINE Flags counted() const {
    return first(rows.size) & (Vec(-1.f) < __builtin_convertvector(labels, Floats));
  }

  // x in the lanes of live rows, and 0 in the others.
  template <class Value>
  Vec per_row(Value x) const {
    Vec lanes = 0.f;
    for (int lane = 0; lane < rows.size; ++lane)
      if (rows.live(lane)) set_lane(lanes, lane, x(rows.first + lane));
    return lanes;
  }

  MF_INLINE Vec grad_outputs(const GradOutput& grad_output) const {
    return grad_output.stride ? per_row([&](int64_t row) { return grad_output[row]; }) : grad_output[0];
  }

  // The targets as given, before smoothing.
  void read(int64_t begin, int width, Vec* square) const {
    if (target_.soft) return read_square(target_.soft, rows, begin, width, square);
    std::fill_n(square, kLanes, Vec(0.f));
    for (int lane = 0; lane < rows.size; ++lane)
      if (uint64_t(labels[lane] - begin) < uint64_t(width)) square[labels[lane] - begin].v[lane] = 1.f;
  }
};

}  // namespace mf::MF_ISA
