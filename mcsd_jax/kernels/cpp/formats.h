// How weights, scales, keys and values are held.
//
// `values` reads one number for each lane, in order. For a product, one vector of stored numbers widens, exactly, into
// `kParts` operands, in whatever order costs least, and `operands` lays out the inputs that they meet in the same way.
#pragma once

#include <cmath>
#include <limits>

#include "vectors.h"

namespace mcsd {

// One stored integer for each lane.
template <class Stored>
INLINE Ints extended(const Stored* stored) {
#if defined(X86)  // GCC would convert these in halves, or one by one
  using Half = long long __attribute__((vector_size(VECTOR_BYTES / 2)));
  if constexpr (sizeof(Stored) == 2) return Ints(X86(cvtepu16_epi32)(load<Half>(stored)));
  else if constexpr (kLanes == 8)
    return Ints(X86(cvtepi8_epi32)(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(stored))));
  else return Ints(X86(cvtepi8_epi32)(load<__m128i>(stored)));
#else
  Ints numbers{};
  UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = stored[lane];
  return numbers;
#endif
}

// Finite floats with fewer bits of exponent and of mantissa, which stand at the top of each lane.
template <int kExponent, int kMantissa>
INLINE Floats small_floats(Bits on_top) {
  constexpr uint32_t kRebias = (128u - (1 << (kExponent - 1))) << 23, kOne = 1 << 23;
  Bits size = (on_top >> (8 - kExponent)) & (((1u << (kExponent + kMantissa)) - 1) << (23 - kMantissa));
  // XLA has the processor read a subnormal float32 as 0, so no step may make one.
  Floats subnormal = Floats(size + kRebias + kOne) - Floats(splat(kRebias + kOne));
  return Floats(Bits(Ints(size) < int32_t{kOne} ? subnormal : Floats(size + kRebias)) | (on_top & 0x80000000u));
}

struct Float32 {
  using Stored = float;
  using Operand = Floats;
  static constexpr int kParts = 1;

  static INLINE Floats values(const Stored* stored) { return load<Floats>(stored); }
  static INLINE Operand widen(const Stored* stored, int) { return values(stored); }
  static INLINE Operand operand(const float* inputs, int part) { return load<Floats>(inputs + part * kLanes); }
};

struct Float16 : Float32 {
  using Stored = uint16_t;
  static constexpr int kParts = 2;

  static INLINE Floats values(const Stored* stored) {
#if defined(X86) && defined(__F16C__)
    return X86(cvtph_ps)(load<long long __attribute__((vector_size(VECTOR_BYTES / 2)))>(stored));
#elif defined(__aarch64__)
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(stored)));
#else
    Bits on_top = Bits(extended(stored)) << 16, finite = Bits(small_floats<5, 10>(on_top));
    return Floats((on_top & 0x7c000000u) == 0x7c000000u ? finite | 0x7f800000u : finite);
#endif
  }
  static INLINE Operand widen(const Stored* stored, int part) { return values(stored + part * kLanes); }
};

struct BFloat16 {
  using Stored = uint16_t;

  static INLINE Floats values(const Stored* stored) { return Floats(Bits(extended(stored)) << 16); }

#if BFLOAT16_PAIRS
  using Operand = Bits;
  static constexpr int kParts = 1;

  static INLINE Operand widen(const Stored* stored, int) { return load<Bits>(stored); }
#else
  using Operand = Floats;
  static constexpr int kParts = 2;

  static INLINE Operand widen(const Stored* stored, int part) {
    Bits bits = load<Bits>(stored);
#if SPELT_OUT  // a tile leaves no register for a mask, and a fresh 0 is free
    Floats wide;
    if (part) asm volatile("vpxor %x0, %x0, %x0; vpunpckhwd %1, %0, %0" : "=&x"(wide) : "xm"(bits));
    else asm volatile("vpxor %x0, %x0, %x0; vpunpcklwd %1, %0, %0" : "=&x"(wide) : "xm"(bits));
    return wide;
#else
    return Floats(part ? bits & 0xffff0000u : bits << 16);
#endif
  }
#endif

  // The inputs are rounded to bfloat16, as on any other device.
  static INLINE Operand operand(const float* inputs, int part) {
    Stored stored[2 * kLanes];
    for (int i = 0; i < 2 * kLanes; ++i) {
      uint32_t bits = load<uint32_t>(inputs + i), nearest_even = bits + 0x7fff + (bits >> 16 & 1);
      stored[i] = inputs[i] == inputs[i] ? nearest_even >> 16 : 0x7fc0;
    }
    return widen(stored, part);
  }
};

struct Int8 {
  using Stored = int8_t;

  static INLINE Floats values(const Stored* stored) { return __builtin_convertvector(extended(stored), Floats); }
};

// E4M3, whose largest code is NaN.
struct Float8 {
  using Stored = int8_t;

  static INLINE Floats from_top(Bits on_top) {
    return Floats(Bits(small_floats<4, 3>(on_top)) | Bits((on_top & 0x7f000000u) == 0x7f000000u));
  }
  static INLINE Floats values(const Stored* stored) { return from_top(Bits(extended(stored)) << 24); }
};

// `values` of only the first `count` numbers, and 0 for the rest.
template <class Format>
INLINE Floats first_values(const typename Format::Stored* stored, Size count) {
  if (count >= kLanes) return Format::values(stored);
  typename Format::Stored padded[kLanes] = {};
  std::copy_n(stored, count, padded);
  return Format::values(padded);
}

}  // namespace mcsd
