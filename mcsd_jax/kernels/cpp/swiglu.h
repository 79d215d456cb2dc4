// SwiGLU, for which XLA takes as long over a token of padding as over a real one.
#pragma once

#include "formats.h"

namespace mcsd {

// silu(gate) * up, for one token. It is not inlined, since two copies might be contracted to other multiply-adds.
[[gnu::noinline]] inline void swiglu(const float* gates, const float* ups, float* __restrict outputs, Size width) {
  for (Size at = 0; at < width; at += kLanes) {
    Floats gate = first_values<Float32>(gates + at, width - at);
    if (any(gate != 0.0f)) {
      Floats decay = exponential(gate < 0.0f ? gate : -gate);
      // `exponential` never reaches 0, and a huge gate would magnify what is left.
      decay = gate < -80.0f ? Floats{} : decay;
      gate *= (gate < 0.0f ? decay : splat(1.0f)) / (1.0f + decay);
    }
    store(gate * first_values<Float32>(ups + at, width - at), outputs + at, (width - at) * sizeof(float));
  }
}

}  // namespace mcsd
