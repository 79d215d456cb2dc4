// inputs @ weight.T for a quantised weight, in float32: a few columns of a panel are widened, and meet every token.
#pragma once

#include "quantized.h"
#include "threads.h"

namespace mcsd {

struct WidenedLinear {
  const float* inputs;  // [tokens, width]
  const QuantizedMatrix& weight;
  float* outputs;  // [tokens, rows]
  Size tokens;

  template <class Pool>
  void run(Pool& pool) const {
    parallel_for(pool, weight.panels(), 1, [&](Size begin, Size end) {
      for (Size panel = begin; panel < end; ++panel) multiply_panel(panel);
    });
  }

 private:
  static constexpr int kColumns = 128;

  void multiply_panel(Size panel) const {
    Size blocks = weight.width / weight.block();
    PanelFloats* scales = scratch<PanelFloats, WidenedLinear>(2 * blocks + tokens);
    PanelFloats *offsets = scales + blocks, *sums = offsets + blocks, columns[kColumns];
    std::fill(offsets, sums + tokens, PanelFloats{});
    Ahead ahead = weight.ahead_of(panel, 1, weight.width / 4, weight.is_packed());
    weight.scales.expand(panel, 1, blocks, scales, ahead);
    if (weight.offsets) weight.offsets.expand(panel, 1, blocks, offsets, ahead);
    const uint8_t* codes = weight.codes + panel * weight.panel_bytes();
    if (weight.is_packed()) {
      Bits* unpacked = scratch<Bits, WidenedLinear>(weight.width * kPanel / VECTOR_BYTES);
      weight.unpack(panel, unpacked, ahead);
      codes = reinterpret_cast<const uint8_t*>(unpacked);
    }
    Tiles tiles{tokens, kTileTokens};
    for (Size first = 0; first < weight.width; first += kColumns) {
      Size count = std::min<Size>(kColumns, weight.width - first), block = first / weight.block();
      if (weight.type == Type::kFloat8)
        widen<true>(codes + first * kPanel, count, scales + block, offsets + block, columns, ahead);
      else widen<false>(codes + first * kPanel, count, scales + block, offsets + block, columns, ahead);
      for (Size tile = 0; tile < tiles.count; ++tile) {
        Size token = tiles.first(tile);
        with_constant<kTileTokens>(tiles.size(tile), [&](auto size) {
          add_columns<size>(columns, count, inputs + token * weight.width + first, sums + token);
        });
      }
    }
    for (Size token = 0; token < tokens; ++token) {
      store_panel(sums[token], panel, weight.rows, outputs + token * weight.rows);
    }
  }

  template <bool kFloat8>
  void widen(const uint8_t* codes, Size count, const PanelFloats* scales, const PanelFloats* offsets,
             PanelFloats* __restrict columns, Ahead& ahead) const {
    const bool nibbles = weight.type == Type::kNibbles;
    const int block_bits = weight.block() == 32 ? 5 : 4, zero = weight.zero;
    for (Size line = 0; line < count / 4; ++line, codes += kLineBytes) {
      ahead.step();
      Size first = nibbles ? line / 2 * 8 + line % 2 : 4 * line, block = first >> block_bits;
      UNROLL for (int n = 0; n < 4 * kPanelVectors; ++n) {
        int v = n / 4, byte = n % 4;
        Bits on_top = load<Bits>(codes + v * VECTOR_BYTES) << (24 - 8 * byte);
        Floats values =
            kFloat8 ? Float8::from_top(on_top) : __builtin_convertvector((Ints(on_top) >> 24) - zero, Floats);
        columns[first + (byte << nibbles)].vectors[v] = values * scales[block].vectors[v] - offsets[block].vectors[v];
      }
    }
  }

  template <int kTokens>
  [[gnu::noinline]] void add_columns(const PanelFloats* columns, Size count, const float* given,
                                     PanelFloats* sums) const {
    constexpr int kSums = kTokens * kPanelVectors;
    Floats tile[kSums] = {};
    for (Size column = 0, width = weight.width; column < count; ++column) {
      UNROLL for (int n = 0; n < kSums; ++n) {
        Floats input = splat(given[n / kPanelVectors * width + column]);
        tile[n] = multiply_add(columns[column].vectors[n % kPanelVectors], input, tile[n]);
      }
    }
    UNROLL for (int n = 0; n < kSums; ++n) sums[n / kPanelVectors].vectors[n % kPanelVectors] += tile[n];
  }
};

}  // namespace mcsd
