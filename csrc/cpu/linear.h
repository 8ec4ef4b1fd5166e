// The matrix products of a narrow classifier head, in float32. With few features and many classes they are
// short and wide, which suits no BLAS. Threads share out the classes, and take them a panel at a time. The
// three gradients come from one read of the grad_logits.
#pragma once

#include "kernels.h"
#include "memory.h"
#include "parallel.h"

namespace mf::MF_ISA {

// A tile of sums, and the vectors that feed it, fill the registers.
constexpr int kTileRows = 6, kTileVectors = kLanes == 16 ? 4 : 2, kTileColumns = kTileVectors * kLanes;
constexpr int kFloatsPerLine = 16;

// left[i * row_step + k * depth_step] times right[k * right_step + j]. Right's rows are whole vectors.
struct Factors {
  const float* left;
  int64_t row_step, depth_step;
  const float* right;
  int64_t right_step, depth;
};

// Calls done(i, j, sums, lanes) for up to kTileRows rows from `top`, and `columns` columns from `j`.
template <int kVectors = kTileVectors, class Done>
MF_INLINE void multiply_tile(const Factors& f, int64_t top, int rows, int64_t j, int columns, Done done) {
  if constexpr (kVectors > 1)
    if (columns <= (kVectors - 1) * kLanes)
      return multiply_tile<kVectors - 1>(f, top, rows, j, columns, done);
  const float *left[kTileRows], *right = f.right + j;
  Vec sums[kTileRows][kVectors];
#pragma GCC unroll 6
  for (int i = 0; i < kTileRows; ++i) {
    left[i] = f.left + (top + std::min(i, rows - 1)) * f.row_step;
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) sums[i][v] = 0.f;
  }
#pragma GCC unroll 2
  for (int64_t k = 0; k < f.depth; ++k, right += f.right_step) {
    Vec across[kVectors];
    unrolled<kVectors>([&](int v) MF_LAMBDA { across[v] = load(right + v * kLanes); });
    unrolled<kTileRows>([&](int i) MF_LAMBDA {
      Vec down = left[i][k * f.depth_step];
      unrolled<kVectors>([&](int v) MF_LAMBDA { sums[i][v] += down * across[v]; });
    });
  }
  auto each_sum = [&](auto body) MF_LAMBDA {
    unrolled<kTileRows>([&](int i) MF_LAMBDA {
      unrolled<kVectors>([&](int v) MF_LAMBDA { body(i, v * kLanes, sums[i][v]); });
    });
  };
  if (rows == kTileRows && columns == kVectors * kLanes)
    return each_sum([&](int i, int at, Vec sum) MF_LAMBDA { done(top + i, j + at, sum, Whole{}); });
  alignas(64) float edge[kTileRows][kVectors * kLanes];
  each_sum([&](int i, int at, Vec sum) MF_LAMBDA { store(edge[i] + at, sum); });
  for (int i = 0; i < rows; ++i)
    each_vector(columns, [&](int64_t at, auto n) MF_LAMBDA { done(top + i, j + at, load(edge[i] + at), n); });
}

// The whole product, `rows` by `columns`. Before each tile it calls ahead(top, rows), to prefetch.
template <class Ahead, class Done>
MF_INLINE void multiply(const Factors& factors, int64_t rows, int64_t columns, Ahead ahead, Done done) {
  for (int64_t j = 0; j < columns; j += kTileColumns) {
    int width = int(std::min<int64_t>(kTileColumns, columns - j));
    for (int64_t top = 0; top < rows; top += kTileRows) {
      int count = int(std::min<int64_t>(kTileRows, rows - top));
      if (j == 0) ahead(top, count);
      multiply_tile(factors, top, count, j, width, done);
    }
  }
}

// The rows of a panel lie too far apart for the hardware to prefetch.
MF_INLINE void prefetch(const float* corner, int64_t stride, int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; ++i)
    for (int64_t j = 0; j < columns; j += kFloatsPerLine) __builtin_prefetch(corner + i * stride + j, 0, 2);
}

// Rows of whole, aligned vectors, which start as zeros.
class Packed {
  std::vector<Vec> vectors_;

 public:
  const int64_t pitch;

  Packed(int64_t rows, int64_t columns)
      : vectors_(rows * ((columns + kLanes - 1) / kLanes), 0.f), pitch(vectors_.size() / rows * kLanes) {}
  MF_INLINE float* operator[](int64_t row) { return reinterpret_cast<float*>(vectors_.data()) + row * pitch; }
  void fill(const float* from, int64_t stride, int64_t rows, int64_t columns) {
    for (int64_t i = 0; i < rows; ++i) convert(from + i * stride, (*this)[i], columns);
  }
};

// A part's classes begin at a whole cache line of the first row.
inline Range classes_of(const Linear& head, int part, int parts) {
  Range lines = share((head.classes + kFloatsPerLine - 1) / kFloatsPerLine, part, parts);
  return {lines.begin * kFloatsPerLine, std::min(lines.end * kFloatsPerLine, head.classes)};
}

inline void pack_transposed(const Linear& head, int64_t first, int64_t count, Packed& panel) {
  for (int64_t c = 0; c < count; c += kLanes)
    for (int64_t d = 0; d < head.width; d += kLanes) {
      Vec square[kLanes];
      int depth = int(std::min<int64_t>(kLanes, head.width - d));
      unrolled<kLanes>([&](int i) MF_LAMBDA {
        square[i] = load(head.weight + (first + std::min(c + i, count - 1)) * head.width + d, depth);
      });
      transpose(square);
      unrolled<kLanes>([&](int i) MF_LAMBDA {
        if (i < depth) store(panel[d + i] + c, square[i]);
      });
    }
}

inline void head_logits(int threads, const Linear& given, float* out) {
  Team team{threads};
  int parts = team.parts(given.rows * given.classes);
  team.run(parts, [&](int part) {
    const Linear head = given;
    Range mine = classes_of(head, part, parts);
    Packed panel(head.width, kTileColumns), bias(1, kTileColumns);
    for (int64_t first = mine.begin; first < mine.end; first += kTileColumns) {
      int64_t count = std::min<int64_t>(kTileColumns, mine.end - first);
      int64_t next = std::min<int64_t>(kTileColumns, mine.end - first - count);
      pack_transposed(head, first, count, panel);
      if (head.bias) bias.fill(head.bias + first, 0, 1, count);
      float *corner = out + first, *offsets = bias[0];
      multiply(
          {head.features, head.width, 1, panel[0], kTileColumns, head.width}, head.rows, count,
          [=](int64_t top, int rows)
              MF_LAMBDA { prefetch(corner + top * head.classes + count, head.classes, rows, next); },
          [=](int64_t i, int64_t j, Vec sums, auto n)
              MF_LAMBDA { store(corner + i * head.classes + j, sums + load(offsets + j), n); });
    }
  });
}

// One thread's share of the gradients, a square of the grad_logits at a time.
class PullBack {
  static constexpr int64_t kSide = 96;  // whole tiles and whole vectors
  const Linear head_;
  const LinearGradients out_;
  Packed &features_, &in_features_;
  Packed square_{kSide, kSide}, weight_{kSide, head_.width};

 public:
  PullBack(const Linear& head, const LinearGradients& out, Packed& features, Packed& in_features)
      : head_(head), out_(out), features_(features), in_features_(in_features) {}

  void run(const float* grad_logits, Range classes) {
    for (int64_t first = classes.begin; first < classes.end; first += kSide) {
      int64_t count = std::min(kSide, classes.end - first), stride = head_.classes;
      if (out_.features) weight_.fill(head_.weight + first * head_.width, head_.width, count, head_.width);
      for (int64_t top = 0; top < head_.rows; top += kSide) {
        int64_t rows = std::min(kSide, head_.rows - top);
        square_.fill(grad_logits + top * stride + first, stride, rows, count);
        bool adds = out_.adds || top > 0, is_last = top + rows == head_.rows;
        int64_t next_top = is_last ? 0 : top + rows, next_first = is_last ? first + count : first;
        auto ahead = [=](int64_t i, int n) MF_LAMBDA {
          if (next_top + i + n > head_.rows) return;
          int64_t columns = std::min(kSide, classes.end - next_first);
          prefetch(grad_logits + (next_top + i) * stride + next_first, stride, n, columns);
        };
        if (out_.bias) to_bias(first, count, rows, adds);
        if (out_.weight) to_weight(first, count, top, rows, adds, ahead);
        if (out_.features) to_features(count, top, rows, ahead);
      }
    }
  }

 private:
  void to_bias(int64_t first, int64_t count, int64_t rows, bool adds) {
    each_vector(count, [&](int64_t j, auto n) MF_LAMBDA {
      Vec sum = 0.f;
      for (int64_t i = 0; i < rows; ++i) sum += load(square_[i] + j);
      store(out_.bias + first + j, adds ? sum + load(out_.bias + first + j, n) : sum, n);
    });
  }

  template <class Ahead>
  void to_weight(int64_t first, int64_t count, int64_t top, int64_t rows, bool adds, Ahead ahead) {
    int64_t width = head_.width;
    float* corner = out_.weight + first * width;
    multiply({square_[0], 1, kSide, features_[top], features_.pitch, rows}, count, width, ahead,
             [=](int64_t i, int64_t j, Vec sums, auto n) MF_LAMBDA {
               store(corner + i * width + j, adds ? sums + load(corner + i * width + j, n) : sums, n);
             });
  }

  template <class Ahead>
  void to_features(int64_t count, int64_t top, int64_t rows, Ahead ahead) {
    float* corner = in_features_[top];
    int64_t pitch = in_features_.pitch;
    multiply({square_[0], kSide, 1, weight_[0], pitch, count}, rows, head_.width, ahead,
             [=](int64_t i, int64_t j, Vec sums, auto)
                 MF_LAMBDA { store(corner + i * pitch + j, sums + load(corner + i * pitch + j)); });
  }
};

inline void head_gradients(int threads, const Linear& head, const float* grad_logits,
                           const LinearGradients& out) {
  Team team{threads};
  int parts = team.parts(head.rows * head.classes);
  Packed features(head.rows, head.width);
  features.fill(head.features, head.width, head.rows, head.width);
  std::vector<Packed> in_features(parts, Packed(head.rows, head.width));
  team.run(parts, [&](int part) {
    PullBack(head, out, features, in_features[part]).run(grad_logits, classes_of(head, part, parts));
  });
  if (!out.features) return;
  for (int64_t i = 0; i < head.rows; ++i)
    each_vector(head.width, [&](int64_t j, auto n) MF_LAMBDA {
      Vec sum = 0.f;
      for (Packed& part : in_features) sum += load(part[i] + j);
      store(out.features + i * head.width + j, sum, n);
    });
}

}  // namespace mf::MF_ISA
