// Compiled with no sanitizer, so that only the kernels' own accesses are watched.
#include "scheduler.h"

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

#include "fiber.h"

namespace emulator {
namespace {

constexpr int kMostThreads = 1024, kMostParts = 65535;

// A thread may reach the next meeting before another has left this one, so two sets serve in turn.
struct Meeting {
  int arrived = 0, turn = 0;
  Line line;
  char tokens[2][8];
};

// It is kept to the end of the launch: if the next block had its addresses, it would seem to come after it.
struct Block {
  Meeting of_all;
  std::vector<Meeting> of_warp;
  std::map<const void*, std::vector<unsigned char>> shared;
};

[[noreturn]] void serve();

struct Thread {
  Fiber fiber{serve};
  Position position;
  void *counter, *own;
};

// Blocks take their threads from here in turn. A race between blocks that had the same ones goes unseen.
std::deque<Thread>& pool = *new std::deque<Thread>;
std::minstd_rand chance;

struct Launch {
  const std::function<void()>& kernel;
  int size;
  Fiber host;
  std::deque<Block> blocks;
  std::vector<Thread*> threads, ready;  // of the last block
  Thread* running = nullptr;
  int unfinished = 0;
  uint32_t offers[2][2][kMostThreads];  // by scope and turn
  char refusal[200] = "";
  char started[8], finished[8];  // tokens

  Launch(const std::function<void()>& kernel, int size) : kernel(kernel), size(size), threads(size) {
    ready.reserve(size);
  }

  void run_block(Position position) {
    int first = blocks.size() % (kMostThreads / size) * size;
    while (int(pool.size()) < first + size) pool.emplace_back();
    blocks.emplace_back().of_warp.resize(size / kWarp);
    for (int i = 0; i < size; ++i) {
      Thread& thread = pool[first + i];
      position.thread = {unsigned(i), 0};
      thread.position = position, thread.counter = nullptr;
      threads[i] = &thread;
    }
    release(started);
    unfinished = size;
    wake(0, size);
    leave(host);
    if (unfinished) fail("some threads wait at a barrier or a shuffle that others never reach");
  }

  // The last to be woken runs first, which keeps one warp's stacks in the cache through its shuffles.
  void wake(int first, int count) {
    for (int i = chance() % count, left = count; left--; i = i + 1 < count ? i + 1 : 0)
      ready.push_back(threads[first + i]);
  }

  // To a thread that is ready, or else to the host.
  void leave(Fiber& own) {
    if (ready.empty()) return own.switch_to(host);
    running = ready.back();
    ready.pop_back();
    if (&running->fiber != &own) own.switch_to(running->fiber);
  }
}* launch;

void serve() {
  for (;;) {
    acquire(launch->started);
    launch->kernel();
    release(launch->finished);
    --launch->unfinished;
    launch->leave(launch->running->fiber);
  }
}

enum class Scope { kWarp, kBlock };

// Returns what each thread of the scope offered.
const uint32_t* meet(Scope scope, bool orders_memory, uint32_t offer, Line line) {
  Block& block = launch->blocks.back();
  int own = position().thread.x, size = scope == Scope::kWarp ? kWarp : launch->size,
      first = own / size * size;
  Meeting& meeting = scope == Scope::kWarp ? block.of_warp[own / kWarp] : block.of_all;
  if (meeting.arrived == 0) meeting.line = line;
  if (meeting.line.line() != line.line()) fail("threads meet at different barriers or shuffles");

  uint32_t* offers = launch->offers[int(scope)][meeting.turn];
  void* token = meeting.tokens[meeting.turn];
  offers[own] = offer;
  if (orders_memory) release(token);
  if (++meeting.arrived == size) {
    meeting.arrived = 0, meeting.turn ^= 1;
    launch->wake(first, size);
  }
  launch->leave(launch->running->fiber);
  if (orders_memory) acquire(token);
  return offers + first;
}

uint32_t ballot_of(const uint32_t* flags, int size) {
  uint32_t bits = 0;
  for (int i = 0; i < size; ++i) bits |= flags[i] << i % kWarp;
  return bits;
}

}  // namespace

const Position& position() { return launch->running->position; }

void run(int blocks, int parts, int threads, const std::function<void()>& kernel) {
  if (blocks < 1 || parts < 1 || parts > kMostParts || threads < 1 || threads > kMostThreads ||
      threads % kWarp)
    throw std::runtime_error("masking-fast could not launch a kernel: invalid configuration");
  static std::mutex gpu;
  std::lock_guard alone(gpu);
  auto own = std::make_unique<Launch>(kernel, threads);
  launch = own.get();

  std::vector<unsigned> order(size_t(blocks) * parts);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), chance);
  Index block_size{unsigned(threads), 1}, grid_size{unsigned(blocks), unsigned(parts)};
  for (unsigned i : order) own->run_block({{}, {i % blocks, i / blocks}, block_size, grid_size});
  acquire(own->finished);
  if (*own->refusal) throw std::runtime_error(std::string("device-side assert: ") + own->refusal);
}

uint32_t sync_block(bool flag, Line line) {
  return ballot_of(meet(Scope::kBlock, true, flag, line), launch->size);
}
void sync_warp(Line line) { meet(Scope::kWarp, true, 0, line); }
uint32_t ballot(bool flag, Line line) { return ballot_of(meet(Scope::kWarp, false, flag, line), kWarp); }
uint32_t shuffle(uint32_t value, int lane, Line line) { return meet(Scope::kWarp, false, value, line)[lane]; }

void* shared_memory(const void* key, size_t bytes) {
  Unwatched unwatched;
  return launch->blocks.back().shared.try_emplace(key, bytes, 0xff).first->second.data();
}

void*& own_memory() { return launch->running->own; }

void signal(void* counter) { release(launch->running->counter = counter); }

void fence() {
  if (void* counter = launch->running->counter) acquire(counter);
}

void refuse(const char* format, ...) {
  Unwatched unwatched;
  va_list values;
  va_start(values, format);
  vsnprintf(launch->refusal, sizeof launch->refusal, format, values);
  va_end(values);
}

void fail(const char* fault) {
  const Position& at = position();
  fprintf(stderr, "CUDA emulator: %s, in block (%u, %u)\n", fault, at.block.x, at.block.y);
  abort();
}

}  // namespace emulator
