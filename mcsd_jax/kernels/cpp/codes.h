// How the codes of a panel are packed. A step is 16 columns, and `read` gives one of its four lines as bytes.
//
// `panel` points at the vector that is wanted of the panel's first line. A step takes at most `kLines` in memory.
#pragma once

#include "vectors.h"

namespace mcsd {

constexpr int kStepColumns = 16, kStepLines = 4;

struct ByteCodes {
  static constexpr int kLines = 4;

  INLINE Bits read(const uint8_t* panel, Size step, int line) const {
    return load<Bits>(panel + (kLines * step + line) * kLineBytes);
  }
};

// A stored line has the even ones of eight columns in its low nibbles, and the odd ones in its high nibbles.
struct NibbleCodes {
  static constexpr int kLines = 2;

  INLINE Bits read(const uint8_t* panel, Size step, int line) const {
    return load<Bits>(panel + (kLines * step + line / 2) * kLineBytes) >> 4 * (line % 2) & 0x0f0f0f0fu;
  }
};

// Nibbles that stand for the entries of a table.
struct TableCodes {
  const int8_t* table;  // [16]

  INLINE Bits read(const uint8_t* panel, Size step, int line) const {
    return look_up(table, NibbleCodes{}.read(panel, step, line));
  }
};

// Codes of 5 or 6 bits. Two steps take four lines for their low nibbles, and then a line for each further bit.
template <int kBits>
struct SplitCodes {
  static constexpr int kLines = 3, kHighBits = kBits - 4;

  INLINE Bits read(const uint8_t* panel, Size step, int line) const {
    const uint8_t* group = panel + (step >> 1) * kBits * kLineBytes;
    int is_second = step & 1, shift = line * kHighBits - 4;
    Bits high = load<Bits>(group + (4 + (kBits == 6 && is_second)) * kLineBytes);
    if (kBits == 5) high >>= 4 * is_second;
    high = shift < 0 ? high << -shift : high >> shift;
    return NibbleCodes{}.read(group, is_second, line) | (high & 0x10101010u * ((1 << kHighBits) - 1));
  }
};

}  // namespace mcsd
