// A quantised matrix, as `quantized.py` lays it out for a CPU.
//
// Its rows come in panels of 16. A line of a panel has four bytes of codes from each row, so each lane of a vector
// works on a row of its own, and a panel is one stream through memory.
#pragma once

#include "codes.h"
#include "formats.h"

namespace mcsd {

constexpr int kPanel = 16, kPanelVectors = kPanel / kLanes;
constexpr int kTileTokens = kPanelVectors * 6 < kRegisters ? 6 : 3;  // the most that meet a panel at once

// One number for each row of a panel.
struct PanelFloats {
  Floats vectors[kPanelVectors];
};

// Fetches the codes that come next. Every loop over a panel takes steps, so that memory is never left idle.
struct Ahead {
  uintptr_t address;
  Size pace;  // bytes

  static constexpr int kShortSteps = 4;  // in a step

  INLINE void step() { prefetch(address), address += pace; }
  INLINE void short_step() { prefetch(address), address += size_t(pace) / kShortSteps; }
};

enum class Type { kFloat32, kFloat16, kBFloat16, kFloat8, kInt8, kNibbles, kFiveBits, kSixBits };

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

  // Writes a panel's product for each of `blocks` equal parts of the inputs. It takes a short step `ahead` for each
  // group. It also fetches the factors of the panel that is `band` further on.
  void expand(Size panel, Size band, Size blocks, PanelFloats* __restrict to, Ahead& shared) const {
    Size spans = coarse.values ? coarse.groups : 1, groups = fine.groups / spans, copies = blocks / fine.groups;
    fine.with_format([&](auto format) {
      Ahead ahead = shared;
      auto* stored = fine.of_panel<decltype(format)>(panel);
      for (Size span = 0, per_panel = band * fine.groups; span < spans; ++span) {
        PanelFloats outer;
        UNROLL for (Floats& vector : outer.vectors) vector = splat(1.0f);
        if (coarse.values) {
          coarse.with_format([&](auto own) {
            outer = read(own, coarse.of_panel<decltype(own)>(panel) + span * kPanel, band * coarse.groups);
          });
        }
        for (Size group = 0; group < groups; ++group, stored += kPanel, ahead.short_step()) {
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
  // Also fetches the numbers that are `groups` further on.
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
  Type type;             // nibbles, 5 or 6 bits, int8 or float8
  const int8_t* table;   // [16], or null
  int zero;
  int largest;  // no code is further from `zero`
  Factors scales, offsets;
  Size rows, width;

  Size panels() const { return ceil_div(rows, kPanel); }
  int bits() const { return type == Type::kNibbles ? 4 : type == Type::kFiveBits ? 5 : type == Type::kSixBits ? 6 : 8; }
  Size panel_bytes() const { return kPanel * width * bits() / 8; }
  bool is_packed() const { return bits() < 8; }

  // Such codes are never negative, and a 16-bit sum can hold 8 of their products.
  bool has_small_codes() const { return largest <= 32; }

  // The most inputs, of 16 or 32, that share their scales and offsets.
  int block() const { return width / std::max(scales.fine.groups, offsets.fine.groups) % 32 ? 16 : 32; }

  // Fetches the band of panels that follows the one from `first`, evenly over the work on that. The product takes
  // `steps` of its own for each panel, besides those of `expand` and `unpack`.
  Ahead ahead_of(Size first, Size band, Size steps, bool unpacks) const {
    steps += (scales.fine.groups + offsets.fine.groups) / Ahead::kShortSteps + (unpacks ? width / 8 : 0);
    bool is_last = first + band >= panels();
    return {uintptr_t(codes + (first + band * !is_last) * panel_bytes()), is_last ? 0 : ceil_div(panel_bytes(), steps)};
  }

  // Writes a panel of packed codes as `ByteCodes`, whose lines keep their columns. It takes a step `ahead` for 8
  // columns.
  void unpack(Size panel, Bits* __restrict to, Ahead& shared) const {
    const uint8_t* from = codes + panel * panel_bytes();
    auto unpack_as = [&](auto packing) {
      Ahead ahead = shared;
      for (Size step = 0, steps = width / kStepColumns; step < steps; ++step, ahead.step(), ahead.step()) {
        UNROLL for (int n = 0; n < kStepLines * kPanelVectors; ++n) {
          *to++ = packing.read(from + n % kPanelVectors * VECTOR_BYTES, step, n / kPanelVectors);
        }
      }
      shared = ahead;
    };
    if (table) unpack_as(TableCodes{table});
    else if (type == Type::kNibbles) unpack_as(NibbleCodes{});
    else if (type == Type::kFiveBits) unpack_as(SplitCodes<5>{});
    else unpack_as(SplitCodes<6>{});
  }
};

// Stores the sums of a panel, without the rows that only fill the last one up.
INLINE void store_panel(const PanelFloats& sums, Size panel, Size rows, float* outputs) {
  Size count = rows - panel * kPanel;
  if (count >= kPanel) std::memcpy(outputs + panel * kPanel, &sums, sizeof sums);
  else std::memcpy(outputs + panel * kPanel, &sums, count * sizeof(float));
}

}  // namespace mcsd
