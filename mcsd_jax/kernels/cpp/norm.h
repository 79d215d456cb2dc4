// RMS and layer normalisation, for which XLA starts four kernels, and sums in an order that depends on the rows' count.
#pragma once

#include "formats.h"

namespace mcsd {

inline void subtract_mean(const float* inputs, float* outputs, Size width) {
  Floats sums{};
  for (Size at = 0; at < width; at += kLanes) sums += first_values<Float32>(inputs + at, width - at);
  float mean = total(sums) / width;
  for (Size at = 0; at < width; ++at) outputs[at] = inputs[at] - mean;
}

// Each row over its root mean square, times `weight + offset`. If `centred`, the row's mean is subtracted first.
template <class Format>
void rms_norm(const float* inputs, const typename Format::Stored* weight, float epsilon, float offset, bool centred,
              float* __restrict outputs, Size rows, Size width) {
  for (Size row = 0; row < rows; ++row, inputs += width, outputs += width) {
    if (centred) subtract_mean(inputs, outputs, width);
    const float* values = centred ? outputs : inputs;
    Floats squares{};
    for (Size at = 0; at < width; at += kLanes) {
      Floats some = first_values<Float32>(values + at, width - at);
      squares += some * some;
    }
    float scale = 1 / std::sqrt(total(squares) / width + epsilon);
    for (Size at = 0; at < width; at += kLanes) {
      Floats gain = first_values<Format>(weight + at, width - at) + offset;
      store(first_values<Float32>(values + at, width - at) * scale * gain, outputs + at, (width - at) * sizeof(float));
    }
  }
}

}  // namespace mcsd
