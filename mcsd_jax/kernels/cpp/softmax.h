// A softmax over keys that arrive a block at a time.
#pragma once

#include <cmath>
#include <limits>

#include "vectors.h"

namespace mcsd {

constexpr int kKeys = 64, kKeyVectors = kKeys / kLanes;  // in a block

// A softmax-weighted sum over the keys seen so far, with weights relative to `peak`.
struct Softmax {
  Floats* sum;
  Floats mass{};
  float peak = std::numeric_limits<float>::lowest();

  // Turns a block's scores into weights, and readies the `vectors` of `sum` for their values. `seen` has all bits set
  // for each key that counts. It is not inlined, since two copies might be contracted to other multiply-adds.
  [[gnu::noinline]] void weigh(Floats* scores, const int32_t* seen, float softcap, Size vectors) {
    for (int k = 0; softcap && k < kKeys; ++k) {
      if (seen[k]) scores[k / kLanes][k % kLanes] = softcap * std::tanh(scores[k / kLanes][k % kLanes] / softcap);
    }
    Floats peaks = splat(peak);
    UNROLL for (int v = 0; v < kKeyVectors; ++v) {
      peaks = Greater{}(load<Ints>(seen + v * kLanes) ? scores[v] : peaks, peaks);
    }
    if (any(peaks > peak)) {
      float before = peak;
      for (int lane = 0; lane < kLanes; ++lane) peak = std::max(peak, peaks[lane]);
      Floats shrink = exponential(splat(before - peak));
      mass *= shrink;
      for (Size v = 0; v < vectors; ++v) sum[v] *= shrink;
    }
    Floats added{}, top = splat(peak);
    UNROLL for (int v = 0; v < kKeyVectors; ++v) {
      added += scores[v] = Floats(Ints(exponential(scores[v] - top)) & load<Ints>(seen + v * kLanes));
    }
    mass += added;
  }
};

}  // namespace mcsd
