// The compiler's vector types at the processor's width.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

// A test sets the width by hand, to run the tiles of a wider processor than its own.
#if !defined(VECTOR_BYTES)
#if defined(__AVX512BW__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#endif

// A tile fills all 16 of AVX2's registers. GCC then spills its sums, unless the innermost instructions are spelt out.
#if defined(__AVX2__) && defined(__FMA__) && VECTOR_BYTES == 32 && !defined(__clang__)
#define SPELT_OUT 1
#else
#define SPELT_OUT 0
#endif

// One instruction multiplies pairs of bfloat16, and adds them to float32 sums. On AMD's that doubles the arithmetic.
#if defined(__AVX512BF16__) && VECTOR_BYTES == 64
#define BFLOAT16_PAIRS 1
#else
#define BFLOAT16_PAIRS 0
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace mcsd {

using Size = int64_t;
using Floats = float __attribute__((vector_size(VECTOR_BYTES)));
using Ints = int32_t __attribute__((vector_size(VECTOR_BYTES)));
using Bits = uint32_t __attribute__((vector_size(VECTOR_BYTES)));
using Shorts = int16_t __attribute__((vector_size(VECTOR_BYTES)));

constexpr int kLanes = VECTOR_BYTES / 4;
#if defined(__aarch64__) || VECTOR_BYTES == 64
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

constexpr Size ceil_div(Size total, Size part) { return (total + part - 1) / part; }

constexpr Size kLineBytes = 64;

// The address may lie past the end of an array.
INLINE void prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<void*>(address)); }

// Reads only the first `bytes`, and leaves the rest 0.
template <class Vector>
INLINE Vector load(const void* from, Size bytes = sizeof(Vector)) {
  Vector vector{};
  if (bytes >= Size{sizeof vector}) std::memcpy(&vector, from, sizeof vector);
  else if (bytes > 0) std::memcpy(&vector, from, bytes);
  return vector;
}

INLINE void store(Floats vector, float* to, Size bytes) {
  if (bytes >= Size{sizeof vector}) std::memcpy(to, &vector, sizeof vector);
  else std::memcpy(to, &vector, bytes);
}

INLINE Ints lane_numbers() {
  Ints numbers{};
  UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

INLINE float total(Floats vector) {
  float sum = 0;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) sum += vector[lane];
  return sum;
}

// Exchanges the lanes whose numbers differ in `bit`.
template <int bit, class Vector, size_t... lane>
INLINE Vector exchange(Vector vector, std::index_sequence<lane...>) {
  return Vector{vector[lane ^ bit]...};
}

// Lane i of the result is the sum over the lanes of `vectors[i]`.
template <int count = kLanes, class Vector>
INLINE Vector totals(const Vector* vectors) {
  if constexpr (count == 1) {
    return *vectors;
  } else {
    constexpr int half = count / 2;
    Vector low = totals<half>(vectors), high = totals<half>(vectors + half);
    Ints upper = (lane_numbers() & half) != 0;
    return (upper ? high : low) + exchange<half>(upper ? low : high, std::make_index_sequence<kLanes>{});
  }
}

// `sum + a * b`. With 16-bit factors, each lane of the sum takes two products.
#if SPELT_OUT
INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

INLINE Ints multiply_add(Shorts a, Shorts b, Ints sum) {
  Ints pairs;
  asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=v"(pairs) : "v"(a), "vm"(b));
  return sum;
}
#else
INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return sum + a * b; }

INLINE Ints multiply_add(Shorts a, Shorts b, Ints sum) {
#if defined(__AVX512BW__) && VECTOR_BYTES == 64
  return sum + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__) && VECTOR_BYTES == 32
  return sum + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#else
  Ints products = Ints(a * b);  // both factors were int8, so 16 bits hold them
  return sum + (Ints(Bits(products) << 16) >> 16) + (products >> 16);
#endif
}
#endif

#if BFLOAT16_PAIRS
INLINE Floats multiply_add(Bits a, Bits b, Floats sum) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }
#endif

// e^x for x of at most 0, to float32's precision. It never reaches 0, and keeps a NaN.
INLINE Floats exponential(Floats x) {
  x = x < -80.0f ? Floats{} - 80.0f : x;
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves a whole number in the low bits
  Floats shifted = x * 1.44269504f + kRounder, twos = shifted - kRounder;
  Floats rest = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2 in two parts, of which the first is exact
  Floats series = Floats{} + 1.0f;
  UNROLL for (int term = 7; term > 0; --term) series = 1.0f + series * (rest * (1.0f / term));
  return series * Floats((Bits(shifted) + 127) << 23);
}

}  // namespace mcsd
