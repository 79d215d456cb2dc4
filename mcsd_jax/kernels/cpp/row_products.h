// The two products of attention, in float32: queries times keys, and weights times values.
//
// Each sum is one chain of multiply-adds in the order of the factors, whichever function here computes it. So a query's
// result does not depend on the queries beside it.
#pragma once

#include "formats.h"

namespace mcsd {

// One row of a matrix product, `sums += factors @ matrix`.
struct RowProduct {
  const float* factors;
  Floats* sums;
};

// A matrix whose `count` rows may lie anywhere.
template <class Format>
struct Rows {
  using Stored = typename Format::Stored;

  const Stored* const* rows;
  Size count, width;

  // Adds `size` products with this matrix. A null row is left out, since a factor of 0 would not hide a NaN in it.
  void multiply(const RowProduct* products, Size size) const {
    Tiles tiles{size, kTileRows};
    for (Size tile = 0; tile < tiles.count; ++tile) {
      const RowProduct* own = products + tiles.first(tile);
      with_constant<kTileRows>(tiles.size(tile), [&](auto height) {
        constexpr int kVectors = (height + 1) * 4 < kRegisters ? 4 : 2;
        Size first = 0;
        for (; first + kVectors * kLanes <= width; first += kVectors * kLanes) add_strip<height, kVectors>(own, first);
        for (; first < width; first += kLanes) add_strip<height, 1>(own, first);
      });
    }
  }

  // Adds `size` products with this matrix's transpose, whose factors start at `offset`. No row may be null.
  [[gnu::noinline]] void multiply_transposed(const RowProduct* products, Size size, Size offset, Size also) const {
    for_each_square(also, [&](const Floats* square, Size vector, Size column) __attribute__((always_inline)) {
      for (const RowProduct* product = products; product < products + size; ++product) {
        float edge[kLanes] = {};
        const float* factors = product->factors + offset + column;
        if (column + kLanes > width) factors = std::copy(factors, factors + width - column, edge) - (width - column);
        Floats sum = product->sums[vector];
        UNROLL for (int c = 0; c < kLanes; ++c) sum = multiply_add(square[c], splat(factors[c]), sum);
        product->sums[vector] = sum;
      }
    });
  }

  // Writes the transpose as floats, with its rows `stride` vectors apart. Their number is rounded up to `kLanes`.
  [[gnu::noinline]] void write_transposed(Floats* to, Size stride, Size also) const {
    for_each_square(also, [&](const Floats* square, Size vector, Size column) __attribute__((always_inline)) {
      UNROLL for (int c = 0; c < kLanes; ++c) to[(column + c) * stride + vector] = square[c];
    });
  }

 private:
  static constexpr int kTileRows = 6;

  // Not inlined, since it needs every register.
  template <int kHeight, int kVectors>
  [[gnu::noinline]] void add_strip(const RowProduct* products, Size first) const {
    constexpr int kSums = kHeight * kVectors;
    const float* factors[kHeight];
    UNROLL for (int p = 0; p < kHeight; ++p) factors[p] = products[p].factors;
    Floats tile[kSums];
    UNROLL for (int n = 0; n < kSums; ++n) tile[n] = products[n / kVectors].sums[first / kLanes + n % kVectors];
    for (Size i = 0, end = count, left = width - first; i < end; ++i) {
      if (!rows[i]) continue;
      const Stored* row = rows[i] + first;
      Floats values[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        values[v] = kVectors > 1 || left >= kLanes ? Format::values(row + v * kLanes) : edge_values(row, left);
      }
      UNROLL for (int n = 0; n < kSums; ++n) {
        tile[n] = multiply_add(values[n % kVectors], splat(factors[n / kVectors][i]), tile[n]);
      }
    }
    products = afresh(products);
    UNROLL for (int n = 0; n < kSums; ++n) products[n / kVectors].sums[first / kLanes + n % kVectors] = tile[n];
  }

  // Calls `use(square, vector, column)` with each transposed square, which has 0 past the matrix's edges. Meanwhile it
  // fetches the rows that follow these in memory, and as many from `also` bytes further on.
  template <class Use>
  INLINE void for_each_square(Size also, const Use& use) const {
    uintptr_t next = uintptr_t(rows[0]) + count * width * sizeof(Stored);
    // In this order, a square's sums do not wait for those of the square before it.
    for (Size column = 0; column < width; column += kLanes) {
      for (Size first = 0; first < count; first += kLanes) {
        for (Size bytes = 0; bytes < kLanes * kLanes * Size{sizeof(Stored)}; bytes += kLineBytes, next += kLineBytes) {
          prefetch(next), prefetch(next + also);
        }
        Floats square[kLanes];
        if (first + kLanes <= count && column + kLanes <= width) {
          UNROLL for (int k = 0; k < kLanes; ++k) square[k] = Format::values(rows[first + k] + column);
        } else {
          Floats edge[kLanes] = {};
          for (Size k = first; k < std::min(first + kLanes, count); ++k) {
            edge[k - first] = edge_values(rows[k] + column, width - column);
          }
          UNROLL for (int k = 0; k < kLanes; ++k) square[k] = edge[k];
        }
        transpose(square);
        use(square, first / kLanes, column);
      }
    }
  }

  [[gnu::noinline]] static Floats edge_values(const Stored* stored, Size left) {
    return first_values<Format>(stored, left);
  }
};

}  // namespace mcsd
