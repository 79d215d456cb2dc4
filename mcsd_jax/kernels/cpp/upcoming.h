// Guesses which weights a program reads next, so that idle threads can fetch them meanwhile.
//
// Between two products XLA runs a few small operations on one thread, and memory has nothing to do. A model reads its
// matrices in the same order in every call, so the one that followed a matrix last time will follow it again. A wrong
// guess changes no result, since a prefetch of any address is harmless.
#pragma once

#include <atomic>

#include "vectors.h"

namespace mcsd {

class Upcoming {
 public:
  // Takes note that a product with these weights begins.
  static void note(const void* weights, Size bytes) {
    Matrix& own = successors_[(uintptr_t(weights) * 0x9e3779b97f4a7c15u) >> (64 - kHashBits)];
    next_.set(own.address, own.bytes);
    if (Matrix* earlier = latest_.exchange(&own)) earlier->set(uintptr_t(weights), bytes);
  }

  // Fetches a few more lines of one of the next matrix's equal `shares`. Returns false once there are none left.
  bool fetch_some(Size share, Size shares) {
    uintptr_t address = next_.address;
    if (address != address_) address_ = address, fetched_ = 0;
    Size bytes = next_.bytes / shares;
    if (fetched_ >= std::min(bytes, kMaxBytes)) return false;
    for (int line = 0; line < kLinesAtOnce; ++line, fetched_ += kLineBytes) {
      __builtin_prefetch(reinterpret_cast<void*>(address + share * bytes + fetched_), 0, 2);
    }
    return true;
  }

 private:
  static constexpr int kHashBits = 14, kLinesAtOnce = 16;
  static constexpr Size kMaxBytes = 2 << 20;  // More would push the first lines out of the cache again.

  struct Matrix {
    std::atomic<uintptr_t> address;
    std::atomic<Size> bytes;

    void set(uintptr_t start, Size size) {
      address.store(start, std::memory_order_relaxed), bytes.store(size, std::memory_order_relaxed);
    }
  };

  static inline Matrix successors_[1 << kHashBits], next_;
  static inline std::atomic<Matrix*> latest_;
  uintptr_t address_ = 0;
  Size fetched_ = 0;
};

}  // namespace mcsd
