// Fresh memory. Faulting it in 4 KB at a time costs more than the kernels that fill it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace mf {

// Asks for huge pages where whole ones fit. It is only advice: a refusal costs time and nothing else.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHuge = 2 << 20;
  uintptr_t begin = (uintptr_t(data) + kHuge - 1) & -kHuge, end = (uintptr_t(data) + bytes) & -kHuge;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Uninitialised working memory that starts on a cache line.
template <class T>
class Scratch {
  static constexpr uintptr_t kLine = 64;
  std::unique_ptr<char[]> bytes_;
  T* data_ = nullptr;
  size_t size_;

 public:
  explicit Scratch(int64_t count = 0) : size_(count * sizeof(T)) {
    if (count == 0) return;
    bytes_.reset(new char[size_ + kLine - 1]);
    data_ = reinterpret_cast<T*>((uintptr_t(bytes_.get()) + kLine - 1) & -kLine);
    prefer_huge_pages(data_, size_);
  }
  operator T*() const { return data_; }
  void clear() {
    if (data_) std::memset(static_cast<void*>(data_), 0, size_);
  }
};

}  // namespace mf
