// A token's inputs, rounded to 8 bits in blocks, as `integer_linear.h` reads them.
#pragma once

#include <limits>

#include "vectors.h"

namespace mcsd {

template <class Dot>
struct RoundedBlock {
  using Input = typename Dot::Input;

  Input values[32];  // in the order that the codes meet them
  uint32_t start;    // of each sum, which takes the weight's zero off its codes
  float scale;
  float less;  // the sum of the inputs, negated, for the weight's offsets

  // Rounds `count` blocks, and writes them `stride` apart. A vector's worth are taken at once, so that each lane works
  // out the scale of one. If `is_paired`, the even inputs of each eight come before the odd ones, as nibbles do.
  template <int kSize>
  static void round(const float* given, Size count, bool is_paired, int zero, RoundedBlock* __restrict to,
                    Size stride) {
    constexpr int kVectors = kSize / kLanes;
    Ints sources[kSpan];
    UNROLL for (int i = 0; i < kSpan * kLanes; ++i) {
      sources[i / kLanes][i % kLanes] = is_paired ? source(i, true) : source(i, false);
    }
    for (Size first = 0; first < count; first += kLanes, given += kLanes * kSize) {
      Size size = std::min<Size>(kLanes, count - first);
      Ints parts[kLanes] = {};
      for (Size b = 0; b < size; ++b) {
        // As bits, magnitudes keep their order, with NaN on top.
        UNROLL for (int v = 0; v < kVectors; ++v) {
          parts[b] = Greater{}(parts[b], load<Ints>(given + b * kSize + v * kLanes) & 0x7fffffff);
        }
      }
      Floats scales = Floats(reduced(parts, Greater{})) / 127, least = splat(std::numeric_limits<float>::min());
      scales = scales < least ? least : scales;
      Floats inverses = 1 / scales;
      for (Size b = 0; b < size; ++b) {
        parts[b] = to[(first + b) * stride].template fill<kVectors>(given + b * kSize, inverses[b], sources);
      }
      Ints both = totals(parts), low = Ints(Bits(both) << 16) >> 16, high = (both - low) >> 16;
      Bits starts = Dot::start(zero + Dot::kBias, low, high);
      Floats less = scales * __builtin_convertvector(-low - high, Floats);
      for (Size b = 0; b < size; ++b) {
        RoundedBlock& block = to[(first + b) * stride];
        block.start = starts[b], block.scale = scales[b], block.less = less[b];
      }
    }
  }

 private:
  static constexpr int kSpan = kLanes < 8 ? 2 : 1;  // the vectors that hold eight inputs

  // The input that is kept at `place`.
  static constexpr int source(int place, bool is_paired) {
    int byte = Dot::place(place % 4), half = place / 4 % 2;
    return place / 8 * 8 + (is_paired ? 2 * byte + half : 4 * half + byte);
  }

  // Writes `values`. The lanes of the result add up to two 16-bit sums: of the inputs that meet bytes 0 and 1 of the
  // codes, and above it of those that meet bytes 2 and 3.
  template <int kVectors>
  INLINE Ints fill(const float* __restrict given, float inverse, const Ints* sources) {
    // Adding this leaves the nearest whole number in the low bits. With a scale that is not finite, any will do.
    constexpr float kRounder = 0x1.8p23f;
    using Narrow [[gnu::vector_size(kLanes * sizeof(Input))]] = Input;
    Ints whole[kVectors], sums{};
    UNROLL for (int v = 0; v < kVectors; ++v) {
      whole[v] = Ints(Bits(load<Floats>(given + v * kLanes) * inverse + kRounder) << 24) >> 24;
    }
    UNROLL for (int v = 0; v < kVectors; ++v) {
      Ints placed = shuffled(whole[v - v % kSpan], whole[v - v % kSpan + kSpan - 1], sources[v % kSpan]);
      Narrow narrow = __builtin_convertvector(placed, Narrow);
      std::memcpy(values + v * kLanes, &narrow, sizeof narrow);
      sums += (lane_numbers() & 2) ? Ints(Bits(placed) << 16) : placed;
    }
    return sums;
  }
};

}  // namespace mcsd
