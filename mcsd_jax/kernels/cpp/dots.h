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
  static INLINE Bits start(int zero, Ints low, Ints high) { return Bits(-zero * (low + high)); }

  // Whether a sum can hold a block of 32 products, with codes that are at most `largest` from their zero.
  static constexpr bool holds_32(int) { return true; }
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
// VNNI reads the codes as unsigned.
struct UnsignedDot : ByteInputs {
  static INLINE Sum add(Sum sum, Bits codes, Bits inputs) {
    return Ints(VNNI(Register(sum), Register(codes), Register(inputs)));
  }
};

// So codes that may be negative gain 128 each.
struct SignedDot : UnsignedDot {
  static constexpr int kBias = 128;

  static INLINE Bits operand(Bits codes, int) { return codes ^ 0x80808080u; }
};
using AnyCodesDot = SignedDot;
using SmallCodesDot = UnsignedDot;

#elif defined(X86)
// Codes from 0 to 127, summed in 16 bits. That is twice as fast as `WideDot`.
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
  static INLINE Bits start(int zero, Ints low, Ints high) {
    return (Bits(-zero * low) & 0xffff) | Bits(-zero * high) << 16;
  }

  // A 16-bit sum takes half of a block's products, each of at most `largest` times 127.
  static constexpr bool holds_32(int largest) { return largest <= 16; }
};
using AnyCodesDot = WideDot;
using SmallCodesDot = PairDot;

#else
using AnyCodesDot = WideDot;
using SmallCodesDot = WideDot;
#endif

}  // namespace mcsd
