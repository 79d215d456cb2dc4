// inputs @ weight.T for a weight of floats, which is read once and as it is held.
//
// A thread cuts its rows into a few strands and reads them side by side, since memory serves several long streams
// faster than one. A tile is one row of each strand against a few tokens, and its sums stay in registers. With many
// tokens, the columns are taken in blocks, so that a tile's inputs stay in the nearest cache for all rows of a panel.
// Each output is summed in one order, whatever the number of tokens and threads.
#pragma once

#include "formats.h"
#include "threads.h"

namespace mcsd {

template <class Format>
struct Linear {
  using Stored = typename Format::Stored;
  using Operand = typename Format::Operand;

  const float* inputs;   // [tokens, width]
  const Stored* weight;  // [rows, width]
  float* outputs;        // [tokens, rows]
  Size tokens, rows, width;

  template <class Pool>
  void run(Pool& pool) const {
    Operand* packed = scratch<Operand, Linear>(tokens * steps() * Format::kParts);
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
        Panel panel{first, count, strand, end, passes > 1 ? kBlockSteps * kStep : width, ahead, pace};
        for (Size token = 0; token < tokens; token += whole_tile()) {
          with_constant<kLoneTileTokens>(tile_tokens(token),
                                         [&](auto size) { multiply_panel<size>(packed, token, panel); });
        }
      }
    });
  }

 private:
  static constexpr bool kPairs = std::is_same_v<Operand, Bits>;  // nothing is widened, so registers hold more strands
  static constexpr int kTileTokens = 4, kStrands = kPairs ? 6 : kRegisters == 32 ? 4 : 3;
  static constexpr int kLoneTileTokens = kStrands == 4 ? 6 : 4;  // a wider tile pays only if it saves a second pass
  static constexpr Size kStep = VECTOR_BYTES / sizeof(Stored);   // the numbers in a vector of weights
  static constexpr Size kBlockSteps = (16 << 10) / (kTileTokens * Format::kParts * VECTOR_BYTES);
  static constexpr Size kPanelBytes = 128 << 10;  // of each strand; they stay cached until every token has met them
  static constexpr Size kNearBytes = 768;         // how far ahead a single pass prefetches

  // The same few rows of each strand. Rows from `end` on are not this thread's.
  struct Panel {
    Size first, count, strand, end;
    Size block;           // columns
    uintptr_t ahead;      // the next line to prefetch in the first strand; the others keep up with it
    Size pace, wait = 1;  // steps between two prefetches, and until the next
  };

  Size steps() const { return ceil_div(width, kStep); }
  Size whole_tile() const { return tokens <= kLoneTileTokens ? tokens : kTileTokens; }
  Size tile_tokens(Size first) const { return std::min(tokens - first, whole_tile()); }

  // Lays a token's inputs out in the order that a tile reads them: [tiles, steps, parts, tokens of the tile].
  void pack(Size token, Operand* packed) const {
    Size place = token % whole_tile(), first = token - place, stride = tile_tokens(first);
    Operand* operand = packed + first * steps() * Format::kParts + place;
    for (Size at = 0; at < width; at += kStep) {
      float last[kStep] = {};
      const float* given = inputs + token * width + at;
      if (width - at < kStep) std::copy_n(given, width - at, last), given = last;
      UNROLL for (int part = 0; part < Format::kParts; ++part, operand += stride)* operand =
          Format::operand(given, part);
    }
  }

  // One pass over a panel, for the tile of tokens that starts at `token`.
  template <int kTokens>
  void multiply_panel(const Operand* packed, Size token, Panel& panel) const {
    Floats sums[kTokens * kStrands][kLanes] = {};
    for (Size column = 0; column < width; column += panel.block) {
      const Operand* operands = packed + (token * steps() + column / kStep * kTokens) * Format::kParts;
      for (Size i = 0; i < panel.count; ++i) multiply_tile<kTokens>(operands, panel, i, column, sums);
    }
    for (int t = 0; t < kTokens; ++t) {
      for (int s = 0; s < kStrands; ++s) {
        Size row = panel.first + s * panel.strand, count = std::min(panel.count, panel.end - row);
        if (count > 0) store(totals(sums[t * kStrands + s]), outputs + (token + t) * rows + row, count * sizeof(float));
      }
    }
  }

  // A block of row `i` of each strand. Not inlined, since it needs every register.
  template <int kTokens>
  [[gnu::noinline]] void multiply_tile(const Operand* operands, Panel& panel, Size i, Size column,
                                       Floats (*sums)[kLanes]) const {
    const Stored* starts[kStrands];
    UNROLL for (int s = 0; s < kStrands; ++s) {
      starts[s] = weight + std::min(panel.first + s * panel.strand + i, panel.end - 1) * width;
    }
    Size end = std::min(column + panel.block, width), whole = end - end % kStep;
    Stored last[kStrands][kStep] = {};
    for (int s = 0; whole < end && s < kStrands; ++s) std::copy(starts[s] + whole, starts[s] + end, last[s]);
    Floats tile[kTokens * kStrands];
    UNROLL for (int n = 0; n < kTokens * kStrands; ++n) tile[n] = sums[n][i];
    uintptr_t ahead = panel.ahead, apart = panel.strand * width * sizeof(Stored);
    Size pace = panel.pace, wait = panel.wait;
    auto step = [&](const auto& rows, Size at) __attribute__((always_inline)) {
      if (--wait == 0) {
        UNROLL for (int s = 0; s < kStrands; ++s) prefetch(ahead + s * apart);
        ahead += kLineBytes, wait = pace;
      }
      UNROLL for (int part = 0; part < Format::kParts; ++part, operands += kTokens) {
        Operand weights[kStrands];
        UNROLL for (int s = 0; s < kStrands; ++s) weights[s] = Format::widen(rows[s] + at, part);
        UNROLL for (int n = 0; n < kTokens * kStrands; ++n) {
          tile[n] = multiply_add(weights[n % kStrands], operands[n / kStrands], tile[n]);
        }
      }
    };
    for (Size at = column; at < whole; at += kStep) step(starts, at);
    if (whole < end) step(last, 0);
    panel.ahead = ahead, panel.wait = wait;
    UNROLL for (int n = 0; n < kTokens * kStrands; ++n) sums[n][i] = tile[n];
  }
};

}  // namespace mcsd
