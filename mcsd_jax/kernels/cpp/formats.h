// How weights, keys and values are held.
//
// One vector of stored numbers widens, exactly, into `kParts` operands, in whatever order costs least. That does no
// harm in a product, whose inputs are widened in the same way.
#pragma once

#include <cmath>
#include <limits>

#include "vectors.h"

namespace mcsd {

struct Float32 {
  using Stored = float;
  using Operand = Floats;
  using Sum = Floats;
  static constexpr int kParts = 1;

  static INLINE Operand widen(Bits stored, int) { return Floats(stored); }
  static INLINE float value(Stored stored) { return stored; }

  // Stores a row in this format, and returns the scale that restores it.
  static float narrow(const float* row, Size size, Stored* stored) {
    std::copy_n(row, size, stored);
    return 1;
  }
};

struct BFloat16 : Float32 {
  using Stored = uint16_t;
#if BFLOAT16_PAIRS
  using Operand = Bits;

  static INLINE Operand widen(Bits stored, int) { return stored; }
#else
  static constexpr int kParts = 2;

  static INLINE Operand widen(Bits stored, int part) {
#if SPELT_OUT  // a tile leaves no register for a mask, and a fresh 0 is free
    Floats wide;
    if (part) asm volatile("vpxor %x0, %x0, %x0; vpunpckhwd %1, %0, %0" : "=&x"(wide) : "xm"(stored));
    else asm volatile("vpxor %x0, %x0, %x0; vpunpcklwd %1, %0, %0" : "=&x"(wide) : "xm"(stored));
    return wide;
#else
    return Floats(part ? stored & 0xffff0000u : stored << 16);
#endif
  }
#endif

  static INLINE float value(Stored stored) {
    uint32_t bits = uint32_t{stored} << 16;
    return load<float>(&bits);
  }

  static float narrow(const float* row, Size size, Stored* stored) {
    for (Size i = 0; i < size; ++i) {
      uint32_t bits = load<uint32_t>(row + i), nearest_even = bits + 0x7fff + (bits >> 16 & 1);
      stored[i] = row[i] == row[i] ? nearest_even >> 16 : 0x7fc0;
    }
    return 1;
  }
};

struct Int8 {
  using Stored = int8_t;
  using Operand = Shorts;
  using Sum = Ints;
  static constexpr int kParts = 2;

  static INLINE Operand widen(Bits stored, int part) { return Shorts(part ? stored : stored << 8) >> 8; }

  static float narrow(const float* __restrict row, Size size, Stored* __restrict stored) {
    int32_t largest = 0;  // as bits, which order as the magnitudes do, with NaN on top
    for (Size i = 0; i < size; ++i) largest = std::max(largest, load<int32_t>(row + i) & 0x7fffffff);
    float scale = std::max(load<float>(&largest) / 127, std::numeric_limits<float>::min());
    if (!std::isfinite(scale)) {
      std::fill_n(stored, size, 0);
      return scale;
    }
    for (Size i = 0; i < size; ++i) stored[i] = int32_t(std::rint(row[i] / scale));
    return scale;
  }
};

// Weights that are only held as int8. The inputs stay floats.
struct WidenedInt8 {
  using Stored = int8_t;
  using Operand = Floats;
  using Sum = Floats;
  static constexpr int kParts = 4;

  static INLINE Operand widen(Bits stored, int part) {
    return __builtin_convertvector(Ints(stored << (24 - 8 * part)) >> 24, Floats);
  }
};

}  // namespace mcsd
