// Which tokens of a product meet which matrix.
#pragma once

#include "threads.h"

namespace mcsd {

struct Product {
  const float* inputs;     // [tokens, width]
  const int32_t* experts;  // [tokens], sorted, or null if there is one matrix
  float* outputs;          // [tokens, rows]
  Size tokens, rows, width;

  // Calls `multiply(expert, inputs, outputs, count)` on batches of tokens that have one expert.
  //
  // A token whose inputs are all 0 is left out, and gets zeros. The model gives such inputs to padding and to the nodes
  // that a tree did not need, so a call of a fixed shape costs only what it holds.
  template <class Multiply>
  void in_batches(Size matrices, const Multiply& multiply) const {
    for (Size token = 0; token < tokens;) {
      Size expert = expert_of(token), live[kMostTokens], count = 0;
      for (; token < tokens && expert_of(token) == expert && count < kMostTokens; ++token) {
        const float* given = inputs + token * width;
        if (!is_zero(given)) live[count++] = token;
        else std::fill_n(outputs + token * rows, rows, 0.0f);
      }
      if (!count) continue;
      expert = std::clamp<Size>(expert, 0, matrices - 1);
      if (live[count - 1] - live[0] < count) {
        multiply(expert, inputs + live[0] * width, outputs + live[0] * rows, count);
        continue;
      }
      float *given = scratch<float, Product>(count * (width + rows)), *found = given + count * width;
      for (Size i = 0; i < count; ++i) std::copy_n(inputs + live[i] * width, width, given + i * width);
      multiply(expert, given, found, count);
      for (Size i = 0; i < count; ++i) std::copy_n(found + i * rows, rows, outputs + live[i] * rows);
    }
  }

 private:
  static constexpr Size kMostTokens = 72;  // whose inputs a cache can hold

  bool is_zero(const float* given) const {
    for (Size at = 0; at < width; at += kLanes) {
      if (any(load<Floats>(given + at, (width - at) * sizeof(float)) != 0)) return false;
    }
    return true;
  }

  Size expert_of(Size token) const { return experts ? experts[token] : 0; }
};

}  // namespace mcsd
