// Working memory that one thread reuses from task to task.
#pragma once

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
      const std::size_t rounded = (bytes + kAlignment - 1) / kAlignment * kAlignment;
      memory_.reset(static_cast<std::byte*>(std::aligned_alloc(kAlignment, rounded)));
      if (!memory_) throw std::bad_alloc();
      capacity_ = rounded;
    }
    return memory_.get();
  }

 private:
  struct Free {
    void operator()(std::byte* memory) const { std::free(memory); }
  };
  std::unique_ptr<std::byte, Free> memory_;
  std::size_t capacity_ = 0;
};

}  // namespace stanchion
