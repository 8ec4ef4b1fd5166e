// s = softmax(theta) over each row of the support, the structure term, and the way back to theta.
//
// Rows are mostly far shorter than a vector, so the cells are taken flat, in chunks of whole rows that
// stay in the first-level cache. Only `spread` knows where one row ends and the next begins.
#pragma once

#include <vector>

#include "../maths/structure.h"
#include "elementary.h"
#include "memory.h"
#include "pages.h"
#include "parallel.h"

namespace mf::MF_ISA {

constexpr int64_t kCellWork = 12;  // a cell takes about as long as this many logits

// The cells of part `part`, cut between rows.
inline Range share_cells(const Layout& support, int part, int parts) {
  auto cut = [&](int64_t cell) {
    return cell == support.nnz ? cell : int64_t(support.row_start[support.row_of[cell]]);
  };
  Range even = share(support.nnz, part, parts);
  return {cut(even.begin), cut(even.end)};
}

// One thread's view of a chunk. Its arrays are padded, so whole vectors may be read and written.
class Chunk {
  static constexpr int64_t kCells = 1024;
  static constexpr float kNarrowSpan = 16.f;
  static constexpr int kPad = 32, kArrays = 5;
  static constexpr int kWindow = kLanes / 2;  // up to this row width, comparing neighbours is faster

  const Transition& transition_;
  const Layout& support_;
  int64_t pitch_;
  Scratch<float> arrays_;
  float *row_, *reduced_;

 public:
  Range cells{0, 0};
  float *s, *log_s, *work;

  explicit Chunk(const Transition& transition)
      : transition_(transition),
        support_(transition.support),
        pitch_((std::max(std::min(kCells, support_.nnz), support_.widest_row) / kPad + 2) * kPad),
        arrays_(kArrays * pitch_ + kPad) {
    arrays_.clear();
    float** arrays[kArrays] = {&row_, &reduced_, &s, &log_s, &work};
    for (int i = 0; i < kArrays; ++i) *arrays[i] = arrays_ + kPad + i * pitch_;
  }

  // Calls body() with `s` set, and `log_s` if kLogs, for each chunk of `range` in one draw of theta.
  template <bool kLogs, class Body>
  void each(int64_t draw, Range range, Body body) {
    for (int64_t begin = range.begin; begin < range.end; begin = cells.end) {
      move_to(begin, range.end);
      normalise<kLogs>(draw);
      body();
    }
  }

  // Calls body(offset) for each vector of the chunk.
  template <class Body>
  MF_INLINE void flat(Body body) const {
    for (int64_t i = 0, size = cells.size(); i < size; i += kLanes) body(i);
  }

  // The chunk's part of K.
  double structure(StructureTerm term) const {
    if (term.weight == 0) return 0;
    Total sum;
    each_vector(cells.size(), [&](int64_t i, auto n) MF_LAMBDA {
      sum += padded(structure_cost(load(s + i), side(term, i), term.tempering), n, 0.f);
    });
    return sum.all() / support_.classes;
  }

  // Adds the gradient of `scale * K` in ln s to `work`.
  void add_structure_gradient(StructureTerm term, float scale) {
    if (term.weight == 0) return;
    scale /= support_.classes;
    flat([&](int64_t i) MF_LAMBDA {
      Vec grad_s = structure_cost_slope(load(s + i), side(term, i), term.tempering);
      store(work + i, load(work + i) + scale * grad_s * load(s + i));
    });
  }

  // From a gradient g in ln s, held in `work`, writes that in theta: g - s * (the row's sum of g).
  void write_gradient(const Matrix& gradient, int64_t draw) {
    spread<Add>(work);
    flat([&](int64_t i) MF_LAMBDA { store(work + i, load(work + i) - load(s + i) * load(reduced_ + i)); });
    write(gradient, draw, cells.begin, cells.size(), work);
  }

 private:
  bool windowed() const { return support_.widest_row <= kWindow; }

  void move_to(int64_t begin, int64_t limit) {
    int64_t end = limit;
    if (limit - begin > kCells)
      end = std::max(support_.row_start[support_.row_of[begin + kCells]],
                     support_.row_start[support_.row_of[begin] + 1]);
    if (begin == cells.begin && end == cells.end) return;
    cells = {begin, end};
    if (!windowed()) return;
    // Rows count from 1, so the zeros on either side belong to none.
    const int32_t* row = support_.row_of + begin;
    int32_t before = row[0] - 1;
    each_vector(end - begin, [&](int64_t i, auto n) MF_LAMBDA {
      Ints rows{};
      std::memcpy(&rows, row + i, n * sizeof *row);
      store(row_ + i, __builtin_convertvector(rows - before, Floats));
    });
    std::fill_n(row_ + (end - begin), kPad, 0.f);
  }

  template <bool kLogs>
  void normalise(int64_t draw) {
    Vec high = -kInfinity, minus_low = -kInfinity;
    with_type(transition_.theta.dtype, [&](auto t) MF_LAMBDA {
      const auto* theta = row_of<decltype(t)>(transition_.theta, draw) + cells.begin;
      each_vector(cells.size(), [&](int64_t i, auto n) MF_LAMBDA {
        Vec x = load(theta + i, n);
        store(log_s + i, x);
        high = max(padded(x, n, -kInfinity), high), minus_low = max(padded(-x, n, -kInfinity), minus_low);
      });
    });
    // Where theta spans little, one shift serves every row and costs them no precision to speak of.
    high = across<Max>(high);
    bool one_shift = any(high + across<Max>(minus_low) < kNarrowSpan);
    if (!one_shift) spread<Max>(log_s);
    flat([&](int64_t i) MF_LAMBDA {
      Vec shifted = load(log_s + i) - (one_shift ? high : load(reduced_ + i));
      store(log_s + i, shifted);
      store(s + i, exp(shifted));
    });
    spread<Add>(s);
    flat([&](int64_t i) MF_LAMBDA {
      Vec sum = load(reduced_ + i);
      store(s + i, load(s + i) / sum);
      if constexpr (kLogs) store(log_s + i, load(log_s + i) - log(sum));
    });
  }

  // Sets each cell of `reduced_` to the reduction of `values` over the cell's row.
  template <class Op>
  void spread(const float* values) {
    Op op;
    if (windowed()) {
      int width = int(support_.widest_row);
      return flat([&](int64_t i) MF_LAMBDA {
        Vec row = load(row_ + i), result = load(values + i);
        for (int d = 1; d < width; ++d) {
          result = select(load(row_ + i - d) == row, op(result, load(values + i - d)), result);
          result = select(load(row_ + i + d) == row, op(result, load(values + i + d)), result);
        }
        store(reduced_ + i, result);
      });
    }
    const int32_t* start = support_.row_start + support_.row_of[cells.begin];
    for (; *start < cells.end; ++start) {
      int64_t begin = *start - cells.begin, size = start[1] - start[0];
      Vec result = Op::kNeutral;
      for (int64_t block = 0; block < size; block += kCells) {  // in two levels, to keep long sums exact
        Vec partial = Op::kNeutral;
        each_vector(std::min(kCells, size - block), [&](int64_t i, auto n) MF_LAMBDA {
          partial = op(partial, padded(load(values + begin + block + i), n, Op::kNeutral));
        });
        result = op(result, partial);
      }
      result = across<Op>(result);
      for (int64_t i = 0; i < size; i += kLanes) store(reduced_ + begin + i, result);
    }
  }

  // -1 for cells on the mask, +1 for those off it.
  MF_INLINE Vec side(const StructureTerm& term, int64_t i) const {
    if (!term.allowed) return -1.f;
    uint8_t __attribute__((vector_size(kLanes))) allowed{};
    int64_t cell = cells.begin + i;
    if (cell + kLanes <= support_.nnz) std::memcpy(&allowed, term.allowed + cell, kLanes);
    else std::memcpy(&allowed, term.allowed + cell, support_.nnz - cell);
    Ints on_mask = (Ints)widen(__builtin_convertvector(allowed, Halves));
    return 1.f - 2.f * Vec(__builtin_convertvector(on_mask, Floats));
  }
};

// Calls body(chunk, draw, part) for every chunk of every draw, in parallel.
template <bool kLogs, class Body>
void each_chunk(Team team, const Transition& transition, int64_t draws, Body body) {
  const Layout& support = transition.support;
  int parts = team.parts(draws * support.nnz * kCellWork);
  bool by_draw = draws >= 4 * parts;
  team.run(parts, [&](int part) {
    Chunk chunk(transition);
    Range mine = by_draw ? share(draws, part, parts) : Range{0, draws};
    Range cells = by_draw ? Range{0, support.nnz} : share_cells(support, part, parts);
    for (int64_t draw = mine.begin; draw < mine.end; ++draw)
      chunk.each<kLogs>(draw, cells, [&] { body(chunk, draw, part); });
  });
}

// For a shared theta: writes s and ln s in label order, and returns K.
inline float prepare_columns(Team team, const Transition& transition, const StructureTerm& term, float* s,
                             float* log_s) {
  std::vector<double> structure(team.threads);
  each_chunk<true>(team, transition, 1, [&](Chunk& chunk, int64_t, int part) {
    const int32_t* place = transition.support.place + chunk.cells.begin;
#pragma GCC unroll 4
    for (int64_t i = 0, size = chunk.cells.size(); i < size; ++i)
      s[place[i]] = chunk.s[i], log_s[place[i]] = chunk.log_s[i];
    structure[part] += chunk.structure(term);
  });
  double sum = 0;
  for (double part : structure) sum += part;
  return float(sum);
}

// The gradient in ln s of each cell, in label order, summed over the batch. Each thread has a copy.
class Tallies {
  struct alignas(64) Copy {
    Scratch<float> recent;
    Scratch<double> settled;
    int64_t rows = 0;  // in `recent`
  };
  std::vector<Copy> copies_;
  const Layout& support_;

 public:
  explicit Tallies(const Layout& support) : support_(support) {}

  void resize(int copies) { copies_.resize(copies); }

  // Called by the thread that will use the copy.
  float* start(int copy) {
    Scratch<float>& recent = copies_[copy].recent = Scratch<float>(support_.nnz);
    recent.clear();
    return recent;
  }

  // Notes that more rows are in a copy. Now and then its sums move to float64, before they grow so large
  // that a row's part is rounded away.
  void added(int copy, int rows) {
    Copy& own = copies_[copy];
    if ((own.rows += rows) < std::max<int64_t>(4096, support_.nnz)) return;
    if (!own.settled) (own.settled = Scratch<double>(support_.nnz)).clear();
    for (int64_t i = 0; i < support_.nnz; ++i) own.settled[i] += own.recent[i];
    own.recent.clear();
    own.rows = 0;
  }

  // The sum of the copies, for `cells` in the order of theta.
  void collect(Range cells, float* __restrict sums) const {
    const int32_t* place = support_.place + cells.begin;
    const float* first = copies_[0].recent;
#pragma GCC unroll 4
    for (int64_t i = 0; i < cells.size(); ++i) sums[i] = first[place[i]];
    for (size_t copy = 1; copy < copies_.size(); ++copy) {
      const float* tally = copies_[copy].recent;
#pragma GCC unroll 4
      for (int64_t i = 0; i < cells.size(); ++i) sums[i] += tally[place[i]];
    }
    for (const Copy& copy : copies_)
      if (const double* settled = copy.settled)
        for (int64_t i = 0; i < cells.size(); ++i) sums[i] = float(sums[i] + settled[place[i]]);
  }
};

}  // namespace mf::MF_ISA
