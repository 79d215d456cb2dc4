// RMS normalisation, for which XLA starts four kernels.
#pragma once

#include "formats.h"

namespace mcsd {

// Each row over its root mean square, times `weight + offset`.
template <class Format>
void rms_norm(const float* inputs, const typename Format::Stored* weight, float epsilon, float offset,
              float* __restrict outputs, Size rows, Size width) {
  for (Size row = 0; row < rows; ++row, inputs += width, outputs += width) {
    Floats squares{};
    for (Size at = 0; at < width; at += kLanes) {
      Floats some = first_values<Float32>(inputs + at, width - at);
      squares += some * some;
    }
    float scale = 1 / std::sqrt(total(squares) / width + epsilon);
    for (Size at = 0; at < width; at += kLanes) {
      Floats gain = first_values<Format>(weight + at, width - at) + offset;
      store(first_values<Float32>(inputs + at, width - at) * scale * gain, outputs + at, (width - at) * sizeof(float));
    }
  }
}

}  // namespace mcsd
