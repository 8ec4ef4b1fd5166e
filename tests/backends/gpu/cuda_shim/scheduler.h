// Runs a grid on the CPU, with a fiber for each CUDA thread.
//
// Blocks run one after another, and a thread runs until it meets others. Both orders are drawn afresh for
// each launch, from a fixed seed, so a sum that leans on them differs from one launch to the next.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <source_location>

namespace emulator {

constexpr int kWarp = 32;

struct Index {
  unsigned x, y;
};

struct Position {
  Index thread, block, block_size, grid_size;
};

// The running thread's.
const Position& position();

// Throws std::runtime_error for a grid that a GPU would refuse, or at the end if a thread has `refused`.
void run(int blocks, int parts, int threads, const std::function<void()>& kernel);

// Each of these waits for all threads of the warp or the block, which must come from the same line. As on a
// GPU, only the first two order memory. A ballot has a bit for each lane, set if any such lane's flag is.
using Line = std::source_location;
uint32_t sync_block(bool flag, Line);
void sync_warp(Line);
uint32_t ballot(bool flag, Line);
uint32_t shuffle(uint32_t value, int lane, Line);

// The block's memory for `key`. It starts as NaNs.
void* shared_memory(const void* key, size_t bytes);

// A pointer that belongs to the running thread.
void*& own_memory();

// A release on `counter`. The thread's next `fence` acquires what was released there.
void signal(void* counter);
void fence();

// A device-side assert. The thread goes on, so that what it does with the bad value is checked too.
[[gnu::format(printf, 1, 2)]] void refuse(const char* format, ...);

// For what a GPU leaves undefined. Ends the process, as a sanitizer would.
[[noreturn]] void fail(const char* fault);

}  // namespace emulator
