// inputs @ weight.T, reading the weight once and as it is held.
//
// A thread cuts its rows into a few strands and reads them side by side, since memory serves several long streams
// faster than one. A tile is one row of each strand against a few tokens, and its sums stay in registers.
// Each output is summed in one order, whatever the number of tokens and threads.
#pragma once

#include "formats.h"
#include "threads.h"

namespace mcsd {

template <class Format>
struct Linear {
  using Stored = typename Format::Stored;
  using Operand = typename Format::Operand;
  using Sum = typename Format::Sum;

  const float* inputs;   // [tokens, width]
  const Stored* weight;  // [rows, width]
  const float* scales;   // [rows], or null
  float* outputs;        // [tokens, rows]
  Size tokens, rows, width;

  template <class Pool>
  void run(Pool& pool) const {
    for (Size first = 0; first < tokens; first += kTokensAtOnce) {
      Linear part = *this;
      part.inputs += first * width, part.outputs += first * rows, part.tokens = std::min(tokens - first, kTokensAtOnce);
      part.run_at_once(pool);
    }
  }

 private:
  static constexpr bool kPairs = std::is_same_v<Operand, Bits>;  // nothing is widened, so registers hold more strands
  static constexpr int kTileTokens = 4, kStrands = kPairs ? 6 : kRegisters == 32 ? 4 : 3;
  static constexpr int kLoneTileTokens = kStrands == 4 ? 6 : 4;  // a wider tile pays only if it saves a second pass
  static constexpr Size kTokensAtOnce = 64;
  static constexpr Size kStep = VECTOR_BYTES / sizeof(Stored);  // the numbers in a vector of weights
  static constexpr Size kPanelBytes = 128 << 10;  // of each strand; they stay cached until every token has met them
  static constexpr Size kNearBytes = 768;         // how far ahead a single pass prefetches

  struct Packed {
    Operand* operands;  // [tiles of tokens, steps, parts, tokens of the tile]
    float scales[kTokensAtOnce];
  };

  // The same few rows of each strand. Rows from `end` on are not this thread's.
  struct Panel {
    Size first, count, strand, end;
    uintptr_t ahead;      // the next line to prefetch in the first strand; the others keep up with it
    Size pace, wait = 1;  // steps between two prefetches, and until the next
  };

  Size steps() const { return ceil_div(width, kStep); }
  Size whole_tile() const { return tokens <= kLoneTileTokens ? tokens : kTileTokens; }
  Size tile_tokens(Size first) const { return std::min(tokens - first, whole_tile()); }
  Operand* tile_operands(const Packed& packed, Size first) const {
    return packed.operands + first * steps() * Format::kParts;
  }

  template <class Pool>
  void run_at_once(Pool& pool) const {
    Packed packed{scratch<Operand, Packed>(tokens * steps() * Format::kParts), {}};
    parallel_for(pool, tokens, kTileTokens, [&](Size begin, Size end) {
      for (Size token = begin; token < end; ++token) pack(token, packed);
    });
    Size row_bytes = width * sizeof(Stored), passes = ceil_div(tokens, whole_tile());
    Size depth = std::clamp<Size>(kPanelBytes / row_bytes, 1, kLanes);
    parallel_for(pool, rows, 2 * kStrands * depth, [&](Size begin, Size end) {
      Size strand = ceil_div(end - begin, kStrands);
      for (Size first = begin; first < begin + strand; first += depth) {
        // Several passes fetch the next panel between them. A single pass has only to stay ahead of itself.
        uintptr_t ahead = uintptr_t(weight + first * width) + (passes > 1 ? depth * row_bytes : kNearBytes);
        Size count = std::min(depth, begin + strand - first), pace = passes * kLineBytes / VECTOR_BYTES;
        Panel panel{first, count, strand, end, ahead, pace};
        for (Size pass = 0; pass < passes; ++pass) multiply_panel<kLoneTileTokens>(packed, pass * kTileTokens, panel);
      }
    });
  }

  // Rounds a token's inputs to the weight's format, and lays them out in the order that a tile reads them.
  void pack(Size token, Packed& packed) const {
    Size place = token % whole_tile(), first = token - place, stride = tile_tokens(first);
    Operand* operand = tile_operands(packed, first) + place;
    const float* given = inputs + token * width;
    if constexpr (std::is_same_v<Format, WidenedInt8>) {
      packed.scales[token] = 1;
      for (Size at = 0; at < steps() * kStep; ++at) {
        Size part = at / kStep * Format::kParts + at % Format::kParts;
        operand[part * stride][at % kStep / Format::kParts] = at < width ? given[at] : 0;
      }
    } else {
      Stored* row = scratch<Stored, Linear>(width);
      packed.scales[token] = Format::narrow(given, width, row);
      for (Size at = 0; at < width; at += kStep) {
        Bits stored = load<Bits>(row + at, (width - at) * sizeof(Stored));
        for (int part = 0; part < Format::kParts; ++part, operand += stride) *operand = Format::widen(stored, part);
      }
    }
  }

  // One pass over a panel, for the tile of tokens that starts at `token`.
  template <int kTokens>
  void multiply_panel(const Packed& packed, Size token, Panel& panel) const {
    if constexpr (kTokens > 1) {
      if (tile_tokens(token) < kTokens) return multiply_panel<kTokens - 1>(packed, token, panel);
    }
    Sum sums[kTokens * kStrands][kLanes];
    for (Size i = 0; i < panel.count; ++i) multiply_tile<kTokens>(tile_operands(packed, token), panel, i, sums);
    for (int t = 0; t < kTokens; ++t) {
      for (int s = 0; s < kStrands; ++s) {
        Size row = panel.first + s * panel.strand, count = std::min(panel.count, panel.end - row);
        if (count < 1) break;
        Sum* by_row = sums[t * kStrands + s];
        std::fill(by_row + count, by_row + kLanes, Sum{});
        Floats some = __builtin_convertvector(totals(by_row), Floats);
        if (scales) some = some * packed.scales[token + t] * load<Floats>(scales + row, count * sizeof(float));
        store(some, outputs + (token + t) * rows + row, count * sizeof(float));
      }
    }
  }

  // Row `i` of each strand. Not inlined, since it needs every register.
  template <int kTokens>
  [[gnu::noinline]] void multiply_tile(const Operand* operands, Panel& panel, Size i, Sum (*sums)[kLanes]) const {
    const Stored* starts[kStrands];
    UNROLL for (int s = 0; s < kStrands; ++s) {
      starts[s] = weight + std::min(panel.first + s * panel.strand + i, panel.end - 1) * width;
    }
    Sum tile[kTokens * kStrands] = {};
    uintptr_t ahead = panel.ahead, apart = panel.strand * width * sizeof(Stored);
    Size pace = panel.pace, wait = panel.wait;
    auto step = [&](Size at, Size bytes) __attribute__((always_inline)) {
      if (--wait == 0) {
        UNROLL for (int s = 0; s < kStrands; ++s) prefetch(ahead + s * apart);
        ahead += kLineBytes, wait = pace;
      }
      UNROLL for (int part = 0; part < Format::kParts; ++part, operands += kTokens) {
        Operand weights[kStrands];
        UNROLL for (int s = 0; s < kStrands; ++s) weights[s] = Format::widen(load<Bits>(starts[s] + at, bytes), part);
        UNROLL for (int n = 0; n < kTokens * kStrands; ++n) {
          tile[n] = multiply_add(weights[n % kStrands], operands[n / kStrands], tile[n]);
        }
      }
    };
    Size whole = width - width % kStep;
    for (Size at = 0; at < whole; at += kStep) step(at, VECTOR_BYTES);
    if (whole < width) step(whole, (width - whole) * sizeof(Stored));
    panel.ahead = ahead, panel.wait = wait;
    UNROLL for (int n = 0; n < kTokens * kStrands; ++n) sums[n][i] = tile[n];
  }
};

}  // namespace mcsd
