// Aligned memory that is reused from task to task.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <new>

namespace stanchion {

class Scratch {
 public:
  static constexpr std::size_t kAlignment = 64;

  // At least `bytes`, uninitialised. Earlier contents may be lost.
  std::byte* reserve(std::size_t bytes) {
    if (bytes > capacity_) {
      memory_.reset();
      capacity_ = 0;
      const std::size_t alignment = bytes < 2 * kHugePage ? kAlignment : kHugePage;
      const std::size_t rounded = (bytes + alignment - 1) / alignment * alignment;
      memory_.reset(static_cast<std::byte*>(std::aligned_alloc(alignment, rounded)));
      if (!memory_) throw std::bad_alloc();
#if defined(MADV_HUGEPAGE)
      // Fewer page faults and TLB misses, where the system offers huge pages.
      if (alignment == kHugePage) madvise(memory_.get(), rounded, MADV_HUGEPAGE);
#endif
      capacity_ = rounded;
    }
    return memory_.get();
  }

 private:
  static constexpr std::size_t kHugePage = 2 << 20;

  struct Free {
    void operator()(std::byte* memory) const { std::free(memory); }
  };
  std::unique_ptr<std::byte, Free> memory_;
  std::size_t capacity_ = 0;
};

}  // namespace stanchion
