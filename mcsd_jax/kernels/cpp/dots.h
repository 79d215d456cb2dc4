// The ways in which a processor multiplies codes by inputs that are rounded to 8 bits.
//
// Each lane of a vector of codes holds four bytes of one row. They make `kParts` operands, and each operand meets one
// 32-bit word of a token's inputs, which all lanes share. A sum may wrap around, as long as its final value fits.
#pragma once

#include "vectors.h"

namespace mcsd {

// Signed bytes, widened to 16 bits. It needs no special instruction, and suits any codes.
struct WideDot {
  using Input = int16_t;
  using Sum = Ints;
  static constexpr int kParts = 2, kBias = 0;

  static INLINE Shorts operand(Bits codes, int part) { return Shorts(part ? codes : codes << 8) >> 8; }
  static INLINE Sum add(Sum sum, Shorts codes, Bits inputs) { return multiply_add(codes, Shorts(inputs), sum); }
  static INLINE Ints total(Sum sum) { return sum; }

  // Where the input that meets a lane's `byte` is kept, among four.
  static constexpr int place(int byte) { return byte % 2 * 2 + byte / 2; }

  // What a sum starts from to take `zero` off each code, given the inputs' totals for bytes 0 and 1, and for 2 and 3.
  static INLINE uint32_t start(int zero, int low, int high) { return -zero * (low + high); }
};

struct ByteInputs : WideDot {
  using Input = int8_t;
  static constexpr int kParts = 1;

  static INLINE Bits operand(Bits codes, int) { return codes; }
  static constexpr int place(int byte) { return byte; }
};

#if defined(__ARM_FEATURE_DOTPROD)
struct FourWayDot : ByteInputs {
  static INLINE Sum add(Sum sum, Bits codes, Bits inputs) {
    return Ints(vdotq_s32(int32x4_t(sum), int8x16_t(codes), int8x16_t(inputs)));
  }
};
using AnyCodesDot = FourWayDot;
using SmallCodesDot = FourWayDot;

#elif defined(VNNI)
// VNNI reads the codes as unsigned, so each gains 128.
struct FourWayDot : ByteInputs {
  static constexpr int kBias = 128;

  static INLINE Bits operand(Bits codes, int) { return codes ^ 0x80808080u; }
  static INLINE Sum add(Sum sum, Bits codes, Bits inputs) {
    return Ints(VNNI(Register(sum), Register(codes), Register(inputs)));
  }
};
using AnyCodesDot = FourWayDot;
using SmallCodesDot = FourWayDot;

#elif defined(X86)
// Codes from 0 to 127, summed in 16 bits. That is twice as fast as `WideDot`, and the caller sees that the sums fit.
struct PairDot : ByteInputs {
  using Sum = Halves;

  static INLINE Sum add(Sum sum, Bits codes, Bits inputs) {
#if SPELT_OUT
    Sum pairs;
    asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+x"(sum), "=x"(pairs) : "x"(codes), "x"(inputs));
    return sum;
#else
    return sum + Sum(X86(maddubs_epi16)(Register(codes), Register(inputs)));
#endif
  }
  static INLINE Ints total(Sum sum) { return Ints(X86(madd_epi16)(Register(sum), Register(Shorts{} + 1))); }
  static INLINE uint32_t start(int zero, int low, int high) {
    return uint16_t(-zero * low) | uint32_t(-zero * high) << 16;
  }
};
using AnyCodesDot = WideDot;
using SmallCodesDot = PairDot;

#else
using AnyCodesDot = WideDot;
using SmallCodesDot = WideDot;
#endif

}  // namespace mcsd
