// Transposes a batch of matrices, a tile to a block, so that both the loads and the stores are coalesced.
#include "memory.h"

namespace mf::gpu {
namespace {

constexpr int kWide = 128, kHigh = 32, kThreads = 256, kEach = kWide * kHigh / kThreads;

// A tile is kRows by kColumns, and lies along the matrix's longer side.
template <class Bits, int kRows, int kColumns>
MF_KERNEL(64)
transpose_kernel(const __grid_constant__ Matrices work) {
  auto& tile = shared<uint32_t[kRows][kColumns + 1]>();  // the spare column spreads a column over the banks
  unsigned down = (work.height + kRows - 1) / kRows, across = (work.width + kColumns - 1) / kColumns;
  unsigned place = blockIdx.x % (down * across);
  int64_t origin = blockIdx.x / (down * across) * work.height * work.width;
  int64_t top = int64_t(kColumns > kRows ? place % down : place / across) * kRows;
  int64_t left = int64_t(kColumns > kRows ? place / down : place % across) * kColumns;
  int rows = work.height - top < kRows ? int(work.height - top) : kRows;
  int columns = work.width - left < kColumns ? int(work.width - left) : kColumns;

  int row = threadIdx.x / kColumns, column = threadIdx.x % kColumns, step = kThreads / kColumns;
  const Bits* from = static_cast<const Bits*>(work.from) + origin + (top + row) * work.width + left + column;
  Bits held[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    held[i] = row + i * step < rows && column < columns ? __ldg(from + i * step * work.width) : Bits(0);
#pragma unroll
  for (int i = 0; i < kEach; ++i) tile[row + i * step][column] = held[i];
  __syncthreads();

  row = threadIdx.x % kRows, column = threadIdx.x / kRows, step = kThreads / kRows;
  Bits* to = static_cast<Bits*>(work.to) + origin + (left + column) * work.height + top + row;
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    if (row < rows && column + i * step < columns)
      to[i * step * work.height] = Bits(tile[row][column + i * step]);
}

template <int kRows, int kColumns>
void launch_as(Queue queue, const Matrices& work) {
  int64_t tiles = work.count * ((work.height + kRows - 1) / kRows) * ((work.width + kColumns - 1) / kColumns);
  launch(work.bytes == 2 ? transpose_kernel<uint16_t, kRows, kColumns>
                         : transpose_kernel<uint32_t, kRows, kColumns>,
         queue, int(tiles), 1, kThreads, work);
}

}  // namespace

void transpose(Queue queue, const Matrices& work) {
  (work.width > work.height ? launch_as<kHigh, kWide> : launch_as<kWide, kHigh>)(queue, work);
}

}  // namespace mf::gpu
