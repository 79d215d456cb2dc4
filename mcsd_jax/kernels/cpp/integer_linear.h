// inputs @ weight.T for a quantised weight, in integers.
//
// Each block of 16 or 32 of a token's inputs is rounded to 8 bits, with a scale of its own. Its products with the codes
// are summed exactly, and the blocks are added in order, so a token's result does not depend on the tokens beside it.
//
// A band of one or two panels stays in the cache until every tile of tokens has met it, and meanwhile the next band is
// fetched. So a few tokens cost no more than reading the weight, and many cost only their arithmetic.
#pragma once

#include "dots.h"
#include "quantized.h"
#include "rounded_inputs.h"
#include "threads.h"

namespace mcsd {

template <class Dot>
struct IntegerLinear {
  const float* inputs;  // [tokens, width]
  const QuantizedMatrix& weight;
  float* outputs;  // [tokens, rows]
  Size tokens;
  Size block;  // inputs
  Size blocks = weight.width / block;

  template <class Pool>
  void run(Pool& pool) const {
    Upcoming::note(weight.codes, weight.panels() * weight.panel_bytes());
    Tiles tiles{tokens, kTileTokens};
    Block* rounded = scratch<Block, Block>(tokens * blocks);  // [tiles, blocks, tokens of the tile]
    parallel_for(pool, tiles.count, 1, [&](Size begin, Size end) {
      for (Size tile = begin; tile < end; ++tile) round_tile(tiles.first(tile), tiles.size(tile), rounded);
    });
    Size bands = ceil_div(weight.panels(), kPanels);
    parallel_for(pool, bands, ceil_div(kLeastBytes, kPanels * weight.panel_bytes()), [&](Size begin, Size end) {
      with_packing([&](auto packing, bool unpacks) {
        PanelFloats* factors = scratch<PanelFloats, Band>(2 * kPanels * blocks);
        Bits* unpacked = unpacks ? scratch<Bits, Band>(kPanels * weight.width * kPanel / VECTOR_BYTES) : nullptr;
        for (Size number = begin; number < end; ++number) {
          Size steps = tiles.count * weight.width / kStepColumns * packing.kLines;
          Band band = prepare(number * kPanels, steps, factors, unpacked);
          for (Size tile = 0; tile < tiles.count; ++tile) {
            multiply_tile(packing, band, rounded, tiles.first(tile), tiles.size(tile));
          }
        }
      });
    });
  }

 private:
  using Block = RoundedBlock<Dot>;
  using Sum = typename Dot::Sum;
  static constexpr Size kLeastBytes = 16 << 10;  // of a thread's share
  // Each word of the inputs that is loaded should meet at least two vectors of codes.
  static constexpr int kPanels = kPanelVectors > 1 ? 1 : 2, kVectors = kPanels * kPanelVectors;
  // For more tokens than this, it is faster to unpack split codes once than to join their parts in every tile.
  static constexpr int kSplitTokens = kVectors * 8 < kRegisters ? 4 * kTileTokens : 3;

  // What the tiles of a band share.
  struct Band {
    Size first;  // panel
    const uint8_t* codes[kPanels];
    PanelFloats *scales, *offsets;  // [kPanels, blocks]
    Ahead ahead;
  };

  void round_tile(Size first, Size count, Block* rounded) const {
    auto round = block == 32 ? Block::template round<32> : Block::template round<16>;
    for (Size t = 0; t < count; ++t) {
      const float* given = inputs + (first + t) * weight.width;
      round(given, blocks, weight.type == Type::kNibbles, weight.zero, rounded + first * blocks + t, count);
    }
  }

  // Calls `run` with the way in which tiles read the codes, and whether those have to be unpacked for them first.
  template <class Run>
  void with_packing(const Run& run) const {
    if constexpr (std::is_same_v<Dot, SmallCodesDot>) {
      // Nibbles are so cheap to read that every tile may do so for itself.
      if (weight.type == Type::kNibbles && !weight.table) return run(NibbleCodes{}, false);
      if (weight.type == Type::kFiveBits && tokens <= kSplitTokens) return run(SplitCodes<5>{}, false);
      if (weight.type == Type::kSixBits && tokens <= kSplitTokens) return run(SplitCodes<6>{}, false);
    }
    run(ByteCodes{}, weight.is_packed());
  }

  // Expands the factors of the band that begins with panel `first`, and its codes too if there is room for them.
  [[gnu::noinline]] Band prepare(Size first, Size steps, PanelFloats* factors, Bits* unpacked) const {
    PanelFloats* offsets = weight.offsets ? factors + kPanels * blocks : nullptr;
    Band band{first, {}, factors, offsets, weight.ahead_of(first, kPanels, steps, unpacked)};
    for (int p = 0; p < kPanels; ++p) {
      Size panel = std::min(first + p, weight.panels() - 1);  // A last band that is short takes its panel twice.
      weight.scales.expand(panel, kPanels, blocks, factors + p * blocks, band.ahead);
      if (offsets) weight.offsets.expand(panel, kPanels, blocks, offsets + p * blocks, band.ahead);
      band.codes[p] = weight.codes + panel * weight.panel_bytes();
      if (!unpacked) continue;
      Bits* own = unpacked + p * weight.width * kPanel / VECTOR_BYTES;
      weight.unpack(panel, own, band.ahead);
      band.codes[p] = reinterpret_cast<const uint8_t*>(own);
    }
    return band;
  }

  template <class Codes>
  void multiply_tile(Codes packing, Band& band, const Block* rounded, Size token, Size count) const {
    PanelFloats sums[kTileTokens * kPanels];
    constexpr bool kIsSplit = Codes::kLines == SplitCodes<5>::kLines;
    with_constant<kIsSplit ? std::min(kSplitTokens, kTileTokens) : kTileTokens>(
        count, [&](auto size) { add_codes<size>(packing, band, rounded + token * blocks, sums); });
    for (Size t = 0; t < count; ++t) {
      for (Size p = 0; p < kPanels && band.first + p < weight.panels(); ++p) {
        store_panel(sums[t * kPanels + p], band.first + p, weight.rows, outputs + (token + t) * weight.rows);
      }
    }
  }

  // Not inlined, since it needs every register.
  template <int kTokens, class Codes>
  [[gnu::noinline]] void add_codes(Codes packing, Band& band, const Block* rounded, PanelFloats* sums) const {
    constexpr int kSums = kTokens * kVectors;
    const uint8_t* codes[kPanels];
    std::copy_n(band.codes, kPanels, codes);
    const Size count = blocks, size = block;
    const PanelFloats *scales = band.scales, *offsets = band.offsets;
    Ahead ahead = band.ahead;
    // The sums of floats stay in registers too, if there are enough.
    constexpr bool kHolds = 2 * kSums + 8 <= kRegisters;
    Floats held[kSums] = {};
    if (!kHolds) std::fill_n(sums, kTokens * kPanels, PanelFloats{});
    for (Size b = 0, step = 0; b < count; ++b, rounded += kTokens) {
      Sum tile[kSums];
      UNROLL for (int n = 0; n < kSums; ++n) tile[n] = Sum(splat(rounded[n / kVectors].start));
      Size at = 0;
      do {  // If the loop might be skipped, the compiler would move the sums between registers on both sides of it.
        UNROLL for (int line = 0; line < kPanels * Codes::kLines; ++line) ahead.step();
        UNROLL for (int word = 0; word < kStepLines * Dot::kParts; ++word) {
          decltype(Dot::operand(Bits{}, 0)) operands[kVectors];
          UNROLL for (int v = 0; v < kVectors; ++v) {
            const uint8_t* panel = kPanels == 1 ? afresh(codes[0]) : codes[v / kPanelVectors];
            Bits bytes = packing.read(panel + v % kPanelVectors * VECTOR_BYTES, step, word / Dot::kParts);
            operands[v] = Dot::operand(bytes, word % Dot::kParts);
          }
          UNROLL for (int n = 0; n < kSums; ++n) {
            Bits shared = splat(load<uint32_t>(rounded[n / kVectors].values + at + word * 4 / Dot::kParts));
            tile[n] = Dot::add(tile[n], operands[n % kVectors], shared);
          }
        }
        ++step;
      } while ((at += kStepColumns) < size);
      Floats* totals = kHolds ? held : afresh(sums)->vectors;
      Floats factors[kVectors];
      auto load_factors = [&](const PanelFloats* all) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          factors[v] = all[v / kPanelVectors * count + b].vectors[v % kPanelVectors];
        }
      };
      load_factors(scales);
      Floats added[kSums];
      UNROLL for (int t = 0; t < kTokens; ++t) {
        Floats scale = in_register(splat(rounded[t].scale));
        UNROLL for (int v = 0, n = t * kVectors; v < kVectors; ++v, ++n) {
          Floats scaled = __builtin_convertvector(Dot::total(tile[n]), Floats) * factors[v];
          added[n] = multiply_add(scaled, scale, totals[n]);
        }
      }
      if (offsets) {
        load_factors(offsets);
        UNROLL for (int t = 0; t < kTokens; ++t) {
          Floats less = in_register(splat(rounded[t].less));
          UNROLL for (int v = 0, n = t * kVectors; v < kVectors; ++v, ++n) {
            added[n] = multiply_add(factors[v], less, added[n]);
          }
        }
      }
      UNROLL for (int n = 0; n < kSums; ++n) totals[n] = added[n];
    }
    if (kHolds) std::memcpy(sums, held, sizeof held);
    band.ahead = ahead;
  }
};

template <class Pool>
void integer_linear(Pool& pool, const float* inputs, const QuantizedMatrix& weight, float* outputs, Size tokens) {
  auto run = [&](auto dot) {
    Size block = dot.holds_32(weight.largest) ? weight.block() : 16;
    IntegerLinear<decltype(dot)>{inputs, weight, outputs, tokens, block}.run(pool);
  };
  if (weight.has_small_codes()) run(SmallCodesDot{});
  else run(AnyCodesDot{});
}

}  // namespace mcsd
