// A stack to run on, and the switch between two of them, which the sanitizers are told of.
//
// ThreadSanitizer takes each fiber for a thread, and a switch orders nothing. So it finds a race from the
// barriers and fences that are missing, whatever the order in which the threads happened to run.
#pragma once

#include <sys/mman.h>
#include <ucontext.h>

#include <cstddef>
#include <new>

// Each is null unless its sanitizer is in the process.
extern "C" {
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** fake_stack, const void* bottom, size_t size);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* fake_stack, const void** bottom, size_t* size);
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* token);
[[gnu::weak]] void __tsan_release(void* token);
[[gnu::weak]] void AnnotateIgnoreWritesBegin(const char* file, int line);
[[gnu::weak]] void AnnotateIgnoreWritesEnd(const char* file, int line);
}

namespace emulator {

// What a thread did before it releases a token comes before what another does once it has acquired it.
inline void release(void* token) {
  if (__tsan_release) __tsan_release(token);
}
inline void acquire(void* token) {
  if (__tsan_acquire) __tsan_acquire(token);
}

// While one exists, ThreadSanitizer does not count what this thread writes or allocates.
struct Unwatched {
  Unwatched() {
    if (__tsan_acquire) AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
  }
  ~Unwatched() {
    if (__tsan_acquire) AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
  }
};

class Fiber {
  static constexpr size_t kStackBytes = 256 << 10, kGuardBytes = 64 << 10;
  static constexpr unsigned kNoSync = 1;
  static inline Fiber *leaving_, *entering_;

  void (*entry_)() = nullptr;
  const void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
  void* identity_;
  void* registers_[5];
  bool started_;

  static void arrive(void* fake_stack) {
    if (__sanitizer_finish_switch_fiber)
      __sanitizer_finish_switch_fiber(fake_stack, &leaving_->stack_, &leaving_->stack_bytes_);
  }

  // swapcontext would make a system call each time, and the sanitizers intercept the library's longjmp.
  [[noreturn, gnu::noinline]] void enter() {
    if (started_) __builtin_longjmp(registers_, 1);
    started_ = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = const_cast<void*>(stack_), .ss_flags = 0, .ss_size = stack_bytes_};
    context.uc_link = nullptr;
    makecontext(&context, [] { arrive(nullptr), entering_->entry_(); }, 0);
    setcontext(&context);
    __builtin_trap();
  }

 public:
  // The calling thread.
  Fiber() : identity_(__tsan_acquire ? __tsan_get_current_fiber() : nullptr), started_(true) {}

  // `entry` must not return. The fiber lasts as long as the process.
  explicit Fiber(void (*entry)()) : entry_(entry), started_(false) {
    void* memory = mmap(nullptr, kGuardBytes + kStackBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char* stack = static_cast<char*>(memory) + kGuardBytes;
    if (memory == MAP_FAILED || mprotect(stack, kStackBytes, PROT_READ | PROT_WRITE)) throw std::bad_alloc();
    static size_t made = 0;  // the tops are staggered, or they would all share a few sets of the cache
    stack_ = stack, stack_bytes_ = kStackBytes - made++ % 64 * 576;
    identity_ = __tsan_acquire ? __tsan_create_fiber(0) : nullptr;
  }

  // Returns when some fiber switches back to this one.
  [[gnu::noinline]] void switch_to(Fiber& next) {
    void* fake_stack = nullptr;
    leaving_ = this, entering_ = &next;
    if (__sanitizer_start_switch_fiber)
      __sanitizer_start_switch_fiber(&fake_stack, next.stack_, next.stack_bytes_);
    if (__tsan_acquire) __tsan_switch_to_fiber(next.identity_, kNoSync);
    if (!__builtin_setjmp(registers_)) next.enter();
    arrive(fake_stack);
  }
};

}  // namespace emulator
