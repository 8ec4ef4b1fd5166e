// Transposes a batch of matrices, a tile at a time through a buffer. Read in place, rows that lie a power of
// two apart would evict each other from the cache.
#pragma once

#include "../problem.h"
#include "parallel.h"

namespace mf::MF_ISA {

template <class Bits>
void transpose_as(Team team, const Matrices& work) {
  constexpr int64_t kSide = 32;
  int64_t down = (work.height + kSide - 1) / kSide, across = (work.width + kSide - 1) / kSide;
  int parts = team.parts(work.count * work.height * work.width);
  team.run(parts, [&](int part) {
    Bits tile[kSide][kSide];
    for (auto [index, end] = share(work.count * down * across, part, parts); index < end; ++index) {
      int64_t origin = index / (down * across) * work.height * work.width, place = index % (down * across);
      bool wide = across > down;  // neighbouring tiles then finish the short side first
      int64_t top = (wide ? place % down : place / across) * kSide;
      int64_t left = (wide ? place / down : place % across) * kSide;
      int64_t rows = std::min(kSide, work.height - top), columns = std::min(kSide, work.width - left);
      const Bits* from = static_cast<const Bits*>(work.from) + origin + top * work.width + left;
      Bits* to = static_cast<Bits*>(work.to) + origin + left * work.height + top;
      for (int64_t i = 0; i < rows; ++i) std::copy_n(from + i * work.width, columns, tile[i]);
      for (int64_t j = 0; j < columns; ++j)
#pragma GCC unroll 8
        for (int64_t i = 0; i < rows; ++i) to[j * work.height + i] = tile[i][j];
    }
  });
}

inline void transpose(int threads, const Matrices& work) {
  (work.bytes == 2 ? transpose_as<uint16_t> : transpose_as<uint32_t>)({threads}, work);
}

}  // namespace mf::MF_ISA
