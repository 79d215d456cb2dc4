// inputs @ weight.T for a quantised weight, in integers.
//
// Each block of 16 or 32 of a token's inputs is rounded to 8 bits, with a scale of its own. Its products with the codes
// are summed exactly, and the blocks are added in order, so a token's result does not depend on the tokens beside it.
#pragma once

#include "dots.h"
#include "quantized.h"
#include "threads.h"

namespace mcsd {

template <class Dot>
struct IntegerLinear {
  const float* inputs;  // [tokens, width]
  const QuantizedMatrix& weight;
  float* outputs;  // [tokens, rows]
  Size tokens;
  int block;  // inputs

  template <class Pool>
  void run(Pool& pool) const {
    Tiles tiles{tokens};
    Block* rounded = scratch<Block, Block>(tokens * blocks());  // [tiles, blocks, tokens of the tile]
    parallel_for(pool, tiles.count, 1, [&](Size begin, Size end) {
      for (Size tile = begin; tile < end; ++tile) round_tile(tiles.first(tile), tiles.size(tile), rounded);
    });
    parallel_for(pool, weight.panels(), ceil_div(kLeastBytes, weight.panel_bytes()), [&](Size begin, Size end) {
      for (Size panel = begin; panel < end; ++panel) multiply_panel(panel, tiles, rounded);
    });
  }

 private:
  using Input = typename Dot::Input;
  using Sum = typename Dot::Sum;
  static constexpr Size kLeastBytes = 16 << 10;  // of a thread's share

  struct Block {
    Input values[32];  // in the order that the codes meet them
    uint32_t start;    // of each sum
    float scale, total;
  };

  // What the tiles of a panel share.
  struct Panel {
    const uint8_t* codes;
    PanelFloats *scales, *offsets;  // [blocks]
    Ahead ahead;
  };

  Size blocks() const { return weight.width / block; }

  void round_tile(Size first, Size count, Block* rounded) const {
    bool nibbles = weight.type == Type::kNibbles;
    for (Size t = 0; t < count; ++t) {
      const float* given = inputs + (first + t) * weight.width;
      for (Size b = 0, end = blocks(); b < end; ++b, given += block) {
        Block& to = rounded[first * end + b * count + t];
        if (block == 32) nibbles ? round<32, true>(given, to) : round<32, false>(given, to);
        else nibbles ? round<16, true>(given, to) : round<16, false>(given, to);
      }
    }
  }

  // Of eight inputs, the one that meets byte `i % 4` of the codes in half `i / 4` of a step.
  static constexpr int partner(int i, bool nibbles) { return nibbles ? i % 4 * 2 + i / 4 : i; }

  template <int kSize, bool kNibbles>
  INLINE void round(const float* __restrict given, Block& __restrict to) const {
    int32_t largest = 0;  // as bits, which order as the magnitudes do, with NaN on top
    for (int i = 0; i < kSize; ++i) largest = std::max(largest, load<int32_t>(given + i) & 0x7fffffff);
    to.scale = std::max(load<float>(&largest) / 127, std::numeric_limits<float>::min());
    // Adding this leaves the nearest whole number in the low bits. With a scale that is not finite, any will do.
    constexpr float kRounder = 0x1.8p23f;
    float inverse = 1 / to.scale;
    Ints whole[kSize / kLanes], sums{};
    UNROLL for (int v = 0; v < kSize / kLanes; ++v) {
      Bits shifted = Bits(load<Floats>(given + v * kLanes) * inverse + kRounder);
      sums += whole[v] = Ints(shifted << 24) >> 24;
    }
    Input narrow[kSize];
    for (int i = 0; i < kSize; ++i) narrow[i] = load<int32_t>(reinterpret_cast<const char*>(whole) + 4 * i);
    UNROLL for (int i = 0; i < kSize; ++i) to.values[i / 4 * 4 + Dot::place(i % 4)] =
        narrow[i / 8 * 8 + partner(i % 8, kNibbles)];
    int32_t totals[2] = {};
    UNROLL for (int lane = 0; lane < kLanes; ++lane) totals[(kNibbles ? lane / 4 : lane / 2) % 2] += sums[lane];
    to.start = Dot::start(weight.zero + Dot::kBias, totals[0], totals[1]);
    to.total = to.scale * (totals[0] + totals[1]);
  }

  void multiply_panel(Size number, const Tiles& tiles, const Block* rounded) const {
    bool packed = weight.type == Type::kNibbles && !weight.table;
    Size bytes = weight.panel_bytes(), steps = weight.width / (packed ? 8 : 4) + (weight.offsets ? blocks() : 0);
    PanelFloats* factors = scratch<PanelFloats, Panel>(2 * blocks());
    Panel panel{weight.codes + number * bytes, factors, weight.offsets ? factors + blocks() : nullptr,
                weight.ahead_of(number, tiles.count * steps, tiles.count, weight.table)};
    weight.scales.expand(number, blocks(), panel.scales, panel.ahead);
    if (weight.offsets) weight.offsets.expand(number, blocks(), panel.offsets, panel.ahead);
    if (weight.table) {
      Bits* unpacked = scratch<Bits, Panel>(2 * bytes / VECTOR_BYTES);
      weight.unpack(number, unpacked, panel.ahead);
      panel.codes = reinterpret_cast<const uint8_t*>(unpacked);
    }
    for (Size tile = 0; tile < tiles.count; ++tile) {
      with_constant<Tiles::kMostTokens>(tiles.size(tile), [&](auto count) {
        const Block* own = rounded + tiles.first(tile) * blocks();
        PanelFloats sums[count] = {};
        if (panel.offsets) subtract_offsets<count>(panel, own, sums);
        if (packed) add_codes<count, true>(panel, own, sums);
        else add_codes<count, false>(panel, own, sums);
        for (int t = 0; t < count; ++t) {
          store_panel(sums[t], number, weight.rows, outputs + (tiles.first(tile) + t) * weight.rows);
        }
      });
    }
  }

  template <int kTokens>
  [[gnu::noinline]] void subtract_offsets(Panel& panel, const Block* rounded, PanelFloats* sums) const {
    constexpr int kSums = kTokens * kPanelVectors;
    Floats tile[kSums] = {};
    Ahead ahead = panel.ahead;
    for (const PanelFloats *own = panel.offsets, *end = own + blocks(); own < end; ++own, rounded += kTokens) {
      ahead.step();
      UNROLL for (int n = 0; n < kSums; ++n) {
        tile[n] = multiply_add(own->vectors[n % kPanelVectors], splat(rounded[n / kPanelVectors].total), tile[n]);
      }
    }
    UNROLL for (int n = 0; n < kSums; ++n) sums[n / kPanelVectors].vectors[n % kPanelVectors] = -tile[n];
    panel.ahead = ahead;
  }

  // Not inlined, since it needs every register. A step takes eight inputs, in two halves.
  template <int kTokens, bool kNibbles>
  [[gnu::noinline]] void add_codes(Panel& panel, const Block* rounded, PanelFloats* sums) const {
    constexpr int kSums = kTokens * kPanelVectors;
    const uint8_t* codes = panel.codes;
    Ahead ahead = panel.ahead;
    const Size size = block;
    for (const PanelFloats *scales = panel.scales, *end = scales + blocks(); scales < end; ++scales) {
      Sum tile[kSums];
      UNROLL for (int n = 0; n < kSums; ++n) tile[n] = Sum(splat(rounded[n / kPanelVectors].start));
      for (Size at = 0; at < size; at += 8, codes += (kNibbles ? 1 : 2) * kLineBytes) {
        ahead.step();
        if (!kNibbles) ahead.step();
        UNROLL for (int word = 0; word < 2 * Dot::kParts; ++word) {
          int half = word / Dot::kParts;
          const uint8_t* line = afresh(codes) + (kNibbles ? 0 : half * kLineBytes);
          decltype(Dot::operand(Bits{}, 0)) operands[kPanelVectors];
          UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            Bits bytes = load<Bits>(line + v * VECTOR_BYTES);
            operands[v] = Dot::operand(kNibbles ? weight.nibbles(bytes, half) : bytes, word % Dot::kParts);
          }
          UNROLL for (int n = 0; n < kSums; ++n) {
            Bits shared = splat(load<uint32_t>(rounded[n / kPanelVectors].values + at + word * 4 / Dot::kParts));
            tile[n] = Dot::add(tile[n], operands[n % kPanelVectors], shared);
          }
        }
      }
      sums = afresh(sums);
      UNROLL for (int n = 0; n < kSums; ++n) {
        int t = n / kPanelVectors, v = n % kPanelVectors;
        Floats scaled = __builtin_convertvector(Dot::total(tile[n]), Floats) * scales->vectors[v];
        sums[t].vectors[v] = multiply_add(scaled, splat(rounded[t].scale), sums[t].vectors[v]);
      }
      rounded += kTokens;
    }
    panel.ahead = ahead;
  }
};

template <class Pool>
void integer_linear(Pool& pool, const float* inputs, const QuantizedMatrix& weight, float* outputs, Size tokens) {
  // A 16-bit sum takes half of a block's products, each of at most `largest` times 127.
  int fitting = weight.largest <= 16 ? 32 : 16;
  if (weight.largest > 32) return IntegerLinear<AnyCodesDot>{inputs, weight, outputs, tokens, weight.block()}.run(pool);
  IntegerLinear<SmallCodesDot>{inputs, weight, outputs, tokens, std::min(weight.block(), fitting)}.run(pool);
}

}  // namespace mcsd
