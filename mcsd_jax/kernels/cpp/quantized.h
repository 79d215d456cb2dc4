// A quantised matrix, as `quantized.py` lays it out for a CPU.
//
// Its rows come in panels of 16. A line of a panel has four bytes of codes from each row, so each lane of a vector
// works on a row of its own, and a panel is one stream through memory.
#pragma once

#include "formats.h"

namespace mcsd {

constexpr int kPanel = 16, kPanelVectors = kPanel / kLanes;

// One number for each row of a panel.
struct PanelFloats {
  Floats vectors[kPanelVectors];
};

// Fetches the codes that come next. Every loop over a panel takes steps, so that memory is never left idle.
struct Ahead {
  uintptr_t address;
  Size pace;  // bytes

  INLINE void step() { prefetch(address), address += pace; }
};

enum class Type { kFloat32, kFloat16, kBFloat16, kFloat8, kInt8, kNibbles };

// A number for each group of inputs in each row.
struct Factor {
  const void* values = nullptr;  // [panels, groups, kPanel]
  Type type = Type::kFloat32;
  Size groups = 0;

  template <class Format>
  INLINE const typename Format::Stored* of_panel(Size panel) const {
    return static_cast<const typename Format::Stored*>(values) + panel * groups * kPanel;
  }

  template <class Run>
  INLINE void with_format(const Run& run) const {
    if (type == Type::kInt8) run(Int8{});
    else if (type == Type::kFloat16) run(Float16{});
    else if (type == Type::kBFloat16) run(BFloat16{});
    else if (type == Type::kFloat8) run(Float8{});
    else run(Float32{});
  }
};

// The product of two factors. The groups of `fine` divide those of `coarse`, which may have no values.
struct Factors {
  Factor fine, coarse;

  explicit operator bool() const { return fine.values; }

  // Writes a panel's product for each of `blocks` equal parts of the inputs. It takes a step `ahead` for each group.
  void expand(Size panel, Size blocks, PanelFloats* __restrict to, Ahead& shared) const {
    Size spans = coarse.values ? coarse.groups : 1, groups = fine.groups / spans, copies = blocks / fine.groups;
    fine.with_format([&](auto format) {
      Ahead ahead = shared;
      auto* stored = fine.of_panel<decltype(format)>(panel);
      for (Size span = 0, per_panel = fine.groups; span < spans; ++span) {
        PanelFloats outer;
        UNROLL for (Floats& vector : outer.vectors) vector = splat(1.0f);
        if (coarse.values) {
          coarse.with_format([&](auto own) {
            outer = read(own, coarse.of_panel<decltype(own)>(panel) + span * kPanel, coarse.groups);
          });
        }
        for (Size group = 0; group < groups; ++group, stored += kPanel, ahead.step()) {
          PanelFloats inner = read(format, stored, per_panel);
          UNROLL for (int v = 0; v < kPanelVectors; ++v) to[(span * groups + group) * copies].vectors[v] =
              inner.vectors[v] * outer.vectors[v];
        }
      }
      shared = ahead;
    });
    for (Size first = 0; copies > 1 && first < blocks; first += copies) {
      for (Size copy = 1; copy < copies; ++copy) {
        UNROLL for (int v = 0; v < kPanelVectors; ++v) to[first + copy].vectors[v] = to[first].vectors[v];
      }
    }
  }

 private:
  // Also fetches the same numbers of the next panel.
  template <class Format>
  static INLINE PanelFloats read(Format, const typename Format::Stored* stored, Size groups) {
    prefetch(uintptr_t(stored) + groups * kPanel * sizeof *stored);
    PanelFloats floats;
    UNROLL for (int v = 0; v < kPanelVectors; ++v) floats.vectors[v] = Format::values(stored + v * kLanes);
    return floats;
  }
};

// weight = scales * (code - zero) - offsets, where a nibble may stand for the code in its place in `table`.
struct QuantizedMatrix {
  const uint8_t* codes;  // [panels, lines, kPanel, 4]
  Type type;             // nibbles, int8 or float8
  const int8_t* table;   // [16], or null
  int zero;
  int largest;  // no code is further from `zero`
  Factors scales, offsets;
  Size rows, width;

  Size panels() const { return ceil_div(rows, kPanel); }
  Size panel_bytes() const { return kPanel * width / (type == Type::kNibbles ? 2 : 1); }

  // The most inputs, of 16 or 32, that share their scales and offsets.
  int block() const { return width / std::max(scales.fine.groups, offsets.fine.groups) % 32 ? 16 : 32; }

  // For a product that takes `steps` of its own in a panel, besides those of `expand` and `unpack`. Several passes
  // fetch the next panel between them. A single pass has only to stay ahead of itself.
  Ahead ahead_of(Size panel, Size steps, Size passes, bool unpacks) const {
    constexpr Size kNearBytes = 1024;
    steps += scales.fine.groups + offsets.fine.groups + (unpacks ? width / 8 : 0);
    Size distance = passes > 1 || unpacks ? panel_bytes() : kNearBytes;
    return {uintptr_t(codes + panel * panel_bytes()) + distance, ceil_div(panel_bytes(), steps)};
  }

  // The codes in the low nibbles of some bytes, or in the high ones.
  static INLINE Bits nibbles(Bits bytes, bool high) { return (high ? bytes >> 4 : bytes) & 0x0f0f0f0fu; }

  // Writes a panel of nibbles as bytes. A line becomes two: that of the even inputs, and that of the odd ones.
  void unpack(Size panel, Bits* __restrict to, Ahead& ahead) const {
    const uint8_t *from = codes + panel * panel_bytes(), *end = from + panel_bytes();
    for (const int8_t* entries = table; from < end; from += kLineBytes) {
      ahead.step();
      UNROLL for (int n = 0; n < 2 * kPanelVectors; ++n, ++to) {
        *to = nibbles(load<Bits>(from + n % kPanelVectors * VECTOR_BYTES), n / kPanelVectors);
        if (entries) *to = look_up(entries, *to);
      }
    }
  }
};

// Stores the sums of a panel, without the rows that only fill the last one up.
INLINE void store_panel(const PanelFloats& sums, Size panel, Size rows, float* outputs) {
  Size count = rows - panel * kPanel;
  if (count >= kPanel) std::memcpy(outputs + panel * kPanel, &sums, sizeof sums);
  else std::memcpy(outputs + panel * kPanel, &sums, count * sizeof(float));
}

// A tile is a panel against a few tokens, whose sums stay in registers. Tokens are shared evenly among the tiles.
struct Tiles {
  static constexpr int kMostTokens = kPanelVectors * 6 < kRegisters ? 6 : 3;
  Size tokens, count = ceil_div(tokens, kMostTokens);

  Size first(Size tile) const { return tile * tokens / count; }
  Size size(Size tile) const { return first(tile + 1) - first(tile); }
};

}  // namespace mcsd
