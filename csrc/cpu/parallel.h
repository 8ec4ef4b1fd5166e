// Splitting work over OpenMP threads, which are torch's own. The split depends only on the sizes and
// the thread count, and partial results are combined in order, so the same call gives the same bits.
#pragma once

#include <algorithm>
#include <exception>
#include <functional>
#include <mutex>
#include <vector>

#include "vec.h"

// What GCC makes of `#pragma omp parallel`, and every OpenMP runtime provides. Clang would make calls to
// LLVM's runtime of the pragma, whose threads would compete with torch's.
extern "C" {
void GOMP_parallel(void (*member)(void*), void* data, unsigned threads, unsigned flags);
int omp_get_num_threads();
int omp_get_thread_num();
}

namespace mf::MF_ISA {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// Part `part` of [0, size) cut into `parts`.
inline Range share(int64_t size, int part, int parts) {
  return {size * part / parts, size * (part + 1) / parts};
}

// Subnormal numbers are slow to make and to read, here and in the matrix products that take the gradient.
class FlushSubnormals {
#if defined(__SSE2__)
  unsigned saved_ = _mm_getcsr();

 public:
  FlushSubnormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }
#endif
};

// Adds up one Total from each part's sums, in order.
template <class Sums, class Pick>
double total(const std::vector<Sums>& parts, Pick pick) {
  double all = 0;
  for (const Sums& part : parts) all += std::invoke(pick, part).all();
  return all;
}

struct Team {
  int threads;

  // `work` is in logits, or what takes as long; a thread must have enough of it to repay being woken.
  int parts(int64_t work, int64_t most = INT32_MAX) const {
    constexpr int64_t kGrain = 24576;
    return int(std::max<int64_t>(1, std::min({work / kGrain, most, int64_t(threads)})));
  }

  // Calls body(part) for each part. Of the parts that throw, the first one's error comes out.
  template <class Body>
  void run(int parts, Body body) const {
    if (parts == 1) return run_part(body, 0);
    std::exception_ptr error;
    int failed = parts;
    std::mutex failing;
    auto member = [&] {
      for (int part = omp_get_thread_num(); part < parts; part += omp_get_num_threads()) {
        try {
          run_part(body, part);
        } catch (...) {
          std::lock_guard lock(failing);
          if (part < failed) failed = part, error = std::current_exception();
        }
      }
    };
    // Always the whole team: a smaller one would make the runtime end threads and start them again.
    GOMP_parallel([](void* data) { (*static_cast<decltype(member)*>(data))(); }, &member, threads, 0);
    if (error) std::rethrow_exception(error);
  }

 private:
  template <class Body>
  __attribute__((noinline)) static void run_part(Body& body, int part) {
    [[maybe_unused]] FlushSubnormals flush;
    body(part);
  }
};

}  // namespace mf::MF_ISA
