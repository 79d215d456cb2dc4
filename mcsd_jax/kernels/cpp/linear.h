// inputs @ weight.T for a weight of floats, which is read once and as it is held.
//
// A thread cuts its rows into a few strands and reads them side by side, since memory serves several long streams
// faster than one. A tile is one row of each strand against a few tokens, and its sums stay in registers. With many
// tokens, as in prefill, the rows are taken in panels, which stay cached until every tile of tokens has met them.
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
    Upcoming::note(weight, rows * width * sizeof(Stored));
    Operand* packed = scratch<Operand, Linear>(tokens * steps() * Format::kParts);
    parallel_for(pool, tokens, kTileTokens, [&](Size begin, Size end) {
      for (Size token = begin; token < end; ++token) pack(token, packed);
    });
    if constexpr (kWideStrands < kUsualStrands) {
      if (whole_tile() > kTileTokens) return multiply<kWideStrands, kWideTokens>(pool, packed);
    }
    multiply < kUsualStrands, kWideStrands<kUsualStrands ? kTileTokens : kWideTokens>(pool, packed);
  }

 private:
  static constexpr bool kPairs = std::is_same_v<Operand, Bits>;  // nothing is widened, so registers hold more strands
  static constexpr int kTileTokens = 4, kUsualStrands = kPairs ? 6 : kRegisters == 32 ? 4 : 3;
  static constexpr int kWideTokens = 6, kWideStrands = kRegisters / 8;  // a wider tile pays if it saves a second pass
  static constexpr Size kStep = VECTOR_BYTES / sizeof(Stored);          // the numbers in a vector of weights
  static constexpr Size kPanelBytes = 128 << 10;                        // of each strand
  static constexpr Size kNearBytes = 768;                               // how far ahead a single pass prefetches

  // The same few rows of each strand. Rows from `end` on are not this thread's.
  struct Panel {
    Size first, count, strand, end;
    uintptr_t ahead;      // the next line to prefetch in the first strand; the others keep up with it
    Size pace, wait = 1;  // steps between two prefetches, and until the next
  };

  Size steps() const { return ceil_div(width, kStep); }
  Size whole_tile() const { return tokens <= kWideTokens ? tokens : kTileTokens; }
  Size tile_tokens(Size first) const { return std::min(tokens - first, whole_tile()); }

  template <int kStrands, int kMostTokens, class Pool>
  void multiply(Pool& pool, const Operand* packed) const {
    Size row_bytes = width * sizeof(Stored), passes = ceil_div(tokens, whole_tile());
    Size depth = std::clamp<Size>(kPanelBytes / row_bytes, 1, kLanes);
    parallel_for(pool, rows, 2 * kStrands * depth, [&](Size begin, Size end) {
      Size strand = ceil_div(end - begin, kStrands);
      for (Size first = begin; first < begin + strand; first += depth) {
        // Several passes fetch the next panel between them. A single pass has only to stay ahead of itself.
        uintptr_t ahead = uintptr_t(weight + first * width) + (passes > 1 ? depth * row_bytes : kNearBytes);
        Size count = std::min(depth, begin + strand - first), pace = passes * kLineBytes / VECTOR_BYTES;
        Panel panel{first, count, strand, end, ahead, pace};
        for (Size token = 0; token < tokens; token += whole_tile()) {
          with_constant<kMostTokens>(tile_tokens(token),
                                     [&](auto size) { multiply_panel<kStrands, size>(packed, token, panel); });
        }
      }
    });
  }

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
  template <int kStrands, int kTokens>
  void multiply_panel(const Operand* packed, Size token, Panel& panel) const {
    Floats sums[kTokens * kStrands][kLanes];
    const Operand* operands = packed + token * steps() * Format::kParts;
    for (Size i = 0; i < panel.count; ++i) multiply_tile<kStrands, kTokens>(operands, panel, i, sums);
    for (int t = 0; t < kTokens; ++t) {
      for (int s = 0; s < kStrands; ++s) {
        Size row = panel.first + s * panel.strand, count = std::min(panel.count, panel.end - row);
        if (count < 1) break;
        Floats* by_row = sums[t * kStrands + s];
        std::fill(by_row + count, by_row + kLanes, Floats{});
        store(totals(by_row), outputs + (token + t) * rows + row, count * sizeof(float));
      }
    }
  }

  // Row `i` of each strand. Not inlined, since it needs every register.
  template <int kStrands, int kTokens>
  [[gnu::noinline]] void multiply_tile(const Operand* operands, Panel& panel, Size i, Floats (*sums)[kLanes]) const {
    const Stored* starts[kStrands];
    UNROLL for (int s = 0; s < kStrands; ++s) {
      starts[s] = weight + std::min(panel.first + s * panel.strand + i, panel.end - 1) * width;
    }
    Size whole = width - width % kStep;
    Stored last[kStrands][kStep];
    for (int s = 0; whole < width && s < kStrands; ++s) {
      std::fill(std::copy(starts[s] + whole, starts[s] + width, last[s]), last[s] + kStep, 0);
    }
    Floats tile[kTokens * kStrands] = {};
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
    for (Size at = 0; at < whole; at += kStep) step(starts, at);
    if (whole < width) step(last, 0);
    panel.ahead = ahead, panel.wait = wait;
    UNROLL for (int n = 0; n < kTokens * kStrands; ++n) sums[n][i] = tile[n];
  }
};

}  // namespace mcsd
