// The compiler's vector types at the processor's width.
#pragma once

// For Arm, GCC would move a tile's loads so far ahead that its sums no longer fit the registers.
#if defined(__aarch64__) && !defined(__clang__)
#pragma GCC optimize("no-schedule-insns")
#endif

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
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

// `X86(name)` is the intrinsic of that name for a whole vector, and `VNNI` is its product of bytes.
#if defined(__AVX512BW__) && VECTOR_BYTES == 64
#define X86(name) _mm512_##name
#elif defined(__AVX2__) && VECTOR_BYTES == 32
#define X86(name) _mm256_##name
#endif
#if defined(__AVX512VNNI__) && VECTOR_BYTES == 64
#define VNNI _mm512_dpbusd_epi32
#elif defined(__AVXVNNI__) && VECTOR_BYTES == 32
#define VNNI _mm256_dpbusd_avx_epi32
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
using Halves = uint16_t __attribute__((vector_size(VECTOR_BYTES)));
using Register = long long __attribute__((vector_size(VECTOR_BYTES)));  // as x86's intrinsics take integers

constexpr int kLanes = VECTOR_BYTES / 4;
#if defined(__aarch64__) || VECTOR_BYTES == 64
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

constexpr Size ceil_div(Size total, Size part) { return (total + part - 1) / part; }

// Some tokens, shared evenly among the fewest tiles. A tile has so few that its sums stay in registers.
struct Tiles {
  Size tokens, max_tokens, count = ceil_div(tokens, max_tokens);

  Size first(Size tile) const { return tile * tokens / count; }
  Size size(Size tile) const { return first(tile + 1) - first(tile); }
};

// Calls `run(std::integral_constant<int, count>)`, for a `count` of at most `kMost`.
template <int kMost, class Run>
INLINE void with_constant(Size count, const Run& run) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, run);
  }
  run(std::integral_constant<int, kMost>{});
}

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

// Hides an address from the compiler, which then cannot spend registers on keeping what it points to.
template <class Item>
INLINE Item* afresh(Item* address) {
  asm volatile("" : "+r"(address));
  return address;
}

// Keeps the compiler from loading a vector anew for each use.
INLINE Floats in_register(Floats vector) {
#if defined(X86)
  asm("" : "+v"(vector));
#endif
  return vector;
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Bits splat(uint32_t value) { return value - Bits{}; }

// Replaces each byte, which is under 16, with that entry of `table`.
INLINE Bits look_up(const int8_t* table, Bits bytes) {
#if defined(X86)
  Bits copies{};
  UNROLL for (int lane = 0; lane < kLanes; ++lane) copies[lane] = load<uint32_t>(table + lane % 4 * 4);
  return Bits(X86(shuffle_epi8)(Register(copies), Register(bytes)));
#elif defined(__aarch64__)
  return Bits(vqtbl1q_s8(vld1q_s8(table), uint8x16_t(bytes)));
#else
  auto each = reinterpret_cast<unsigned char*>(&bytes);
  for (int i = 0; i < VECTOR_BYTES; ++i) each[i] = table[each[i]];
  return bytes;
#endif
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

// Each lane takes the lane that `sources` names, where those of `b` are numbered after those of `a`.
template <class Vector>
INLINE Vector shuffled(Vector a, Vector b, Ints sources) {
#if defined(__clang__)  // It finds the instruction by itself, as long as `sources` is a constant.
  Vector result;
  UNROLL for (int i = 0; i < kLanes; ++i) result[i] = (sources[i] < kLanes ? a : b)[sources[i] % kLanes];
  return result;
#else
  return __builtin_shuffle(a, b, sources);
#endif
}

// Exchanges the lanes of `a` whose numbers have `bit` with the lanes of `b` whose numbers lack it.
template <int bit, class Vector, size_t... lane>
INLINE void exchange(Vector& a, Vector& b, std::index_sequence<lane...>) {
  constexpr Ints kSources{int32_t(lane & bit ? lane - bit + kLanes : lane)...};
  Vector low = shuffled(a, b, kSources);
  b = shuffled(a, b, kSources + bit);
  a = low;
}

// Transposes a square of as many vectors as each has lanes.
template <int bit = kLanes / 2>
INLINE void transpose(Floats* square) {
  UNROLL for (int i = 0; i < kLanes; ++i) {
    if (!(i & bit)) exchange<bit>(square[i], square[i | bit], std::make_index_sequence<kLanes>{});
  }
  if constexpr (bit > 1) transpose<bit / 2>(square);
}

struct Greater {
  template <class Vector>
  INLINE Vector operator()(Vector a, Vector b) const {
    return a > b ? a : b;
  }
};

// Lane i of the result combines the lanes of `vectors[i]`.
template <int count = kLanes, class Vector, class Combine>
INLINE Vector reduced(const Vector* vectors, Combine combine) {
  if constexpr (count == 1) {
    return *vectors;
  } else {
    constexpr int half = count / 2;
    Vector low = reduced<half>(vectors, combine), high = reduced<half>(vectors + half, combine);
    exchange<half>(low, high, std::make_index_sequence<kLanes>{});
    return combine(low, high);
  }
}

template <class Vector>
INLINE Vector totals(const Vector* vectors) {
  return reduced(vectors, std::plus<>{});
}

INLINE bool any(Ints mask) {
#if defined(X86) && VECTOR_BYTES == 64
  return _mm512_test_epi32_mask(Register(mask), Register(mask));
#elif defined(X86)
  return _mm256_movemask_epi8(Register(mask));
#else
  int32_t found = 0;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) found |= mask[lane];
  return found;
#endif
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
#if defined(X86)
  return sum + Ints(X86(madd_epi16)(Register(a), Register(b)));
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
