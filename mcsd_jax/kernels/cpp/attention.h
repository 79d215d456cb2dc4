// Attention to a cached prefix and to masked further tokens, read where they lie.
//
// A query takes its keys in the order of the text, in blocks that start at multiples of 64 positions, whether a key
// lies in the cache or among the further tokens. So its result is the same to the bit in any tree, batch or prefill
// chunk.
#pragma once

#include <array>

#include "row_products.h"
#include "softmax.h"
#include "threads.h"

namespace mcsd {

template <class Format>
struct Attention {
  using Stored = typename Format::Stored;

  struct KeyValues {
    const Stored *keys, *values;  // [batch, kv_heads, slots, dim]
    Size slots;
  };

  const float* queries;  // [batch, kv_heads, group, tokens, dim], scaled
  KeyValues cached, pending, own;
  const int32_t* firsts;   // [batch, tokens]: the first cached position that each token sees
  const int32_t* lengths;  // [batch]: the positions cached, each in the slot of its remainder
  const bool* visible;     // [batch, tokens, pending slots + own slots]
  float softcap;           // 0 for none
  float* outputs;          // like the queries
  Size batch, kv_heads, group, tokens, dim;
  const float* sinks = nullptr;  // [kv_heads, group]: the score of one more key, whose value is 0
  // In latent attention, `keys` has only this many channels. A whole key is a token's value followed by these, so a
  // query has `dim + rotary_dim` channels, and an output has `dim`.
  Size rotary_dim = 0;

  template <class Pool>
  void run(Pool& pool) const {
    Size heads = batch * kv_heads, min_tasks = std::max<Size>(ceil_div(pool.num_threads(), std::max<Size>(heads, 1)), 1);
    Tiles tasks{group * tokens, std::clamp<Size>(ceil_div(group * tokens, min_tasks), 1, kTaskQueries)};
    parallel_for(pool, heads * tasks.count, 1, [&](Size begin, Size end) {
      for (Size task = begin; task < end; ++task) {
        attend(task / tasks.count, tasks.first(task % tasks.count), tasks.size(task % tasks.count));
      }
    });
  }

 private:
  // A task is some queries of one head, which share each block of its keys. They meet it a tile at a time.
  static constexpr int kTaskQueries = 72, kTileQueries = 12;

  struct Query {
    const float* channels;
    const bool* visible;  // [columns]
    Size first;           // the first position that it sees
    float* output;
    Softmax softmax;
  };

  // Some tokens' keys and values, where they lie.
  struct Block {
    const Stored *keys[kKeys], *values[kKeys];
    Size size;
  };

  // The values of a block that a query sees. The others are null, and have no bit set in their masks.
  template <class Held>
  struct Seen {
    const typename Held::Stored* values[kKeys];
    int32_t masks[kKeys];

    void set(int key, const typename Held::Stored* value) { values[key] = value, masks[key] = -(value != nullptr); }
  };

  Size channels() const { return dim + rotary_dim; }
  Size key_dim() const { return rotary_dim ? rotary_dim : dim; }
  Size columns() const { return pending.slots + own.slots; }
  Size vectors() const { return ceil_div(dim, kLanes); }

  void attend(Size head, Size first_query, Size count) const {
    Query asked[kTaskQueries];
    Tiles tiles{take_queries(head, first_query, count, asked), kTileQueries};
    Size length = std::max<Size>(lengths[head / kv_heads], 0), earliest = length;
    for (Size q = 0; q < tiles.tokens; ++q) earliest = std::min(earliest, asked[q].first);
    for (Size start = earliest / kKeys * kKeys; start + kKeys <= length; start += kKeys) {
      Block block = cached_block(head, start, kKeys);
      if (tiles.count > 1) add_widened(block, start, asked, tiles);
      else add_stored(block, start, asked, tiles.tokens);
    }
    Block last = cached_block(head, length / kKeys * kKeys, earliest < length ? length % kKeys : 0);
    for (Size tile = 0; tile < tiles.count; ++tile) {
      finish(head, last, length, asked + tiles.first(tile), tiles.size(tile));
    }
  }

  // Returns how many queries it wrote. Padding sees nothing, so it is left out, and gets zeros.
  Size take_queries(Size head, Size first_query, Size count, Query* asked) const {
    Size row = head / kv_heads, length = std::max<Size>(lengths[row], 0), taken = 0;
    Floats* sums = scratch<Floats, Query>(count * vectors());
    std::fill_n(sums, count * vectors(), Floats{});
    for (Size q = first_query; q < first_query + count; ++q) {
      Size token = row * tokens + q % tokens, number = head * group * tokens + q;
      Size first = std::max<Size>({firsts[token], length - cached.slots, 0});
      Query& query = asked[taken];
      query = {queries + number * channels(), visible + token * columns(), first, outputs + number * dim,
               Softmax{sums + taken * vectors()}};
      if (sinks) query.softmax.peak = sinks[head % kv_heads * group + q / tokens], query.softmax.mass[0] = 1;
      if (first < length || std::count(query.visible, query.visible + columns(), true)) ++taken;
      else std::fill_n(query.output, dim, 0.0f);
    }
    return taken;
  }

  void place(const KeyValues& source, Size head, Size slot, Block& block, Size k) const {
    block.keys[k] = source.keys + (head * source.slots + slot) * key_dim();
    block.values[k] = source.values + (head * source.slots + slot) * dim;
  }

  Block cached_block(Size head, Size start, Size size) const {
    Block block;
    block.size = size;
    for (Size k = 0, slot = size ? start % cached.slots : 0; k < size; ++k) {
      place(cached, head, slot, block, k);
      if (++slot == cached.slots) slot = 0;
    }
    return block;
  }

  Block further_block(Size head, Size first) const {
    Block block;
    block.size = std::min<Size>(kKeys, columns() - first);
    for (Size k = 0, column = first; k < block.size; ++k, ++column) {
      bool is_own = column >= pending.slots;
      place(is_own ? own : pending, head, column - is_own * pending.slots, block, k);
    }
    return block;
  }

  // Calls `use(rows, first channel, bytes from them to the values)` for each part of a block's keys.
  template <class Use>
  void for_key_parts(const Block& block, const Use& use) const {
    if (rotary_dim) use(Rows<Format>{block.values, block.size, dim}, 0, 0);
    Size to_values = rotary_dim ? 0 : uintptr_t(block.values[0]) - uintptr_t(block.keys[0]);
    use(Rows<Format>{block.keys, block.size, key_dim()}, channels() - key_dim(), to_values);
  }

  // Clears each query's scores for a block, which are `stride` vectors apart, and returns the products that fill them.
  static auto scoring(const Query* tile, Size count, Floats* scores, Size stride) {
    std::array<RowProduct, kTileQueries> products{};
    for (Size q = 0; q < count; ++q, scores += stride) {
      UNROLL for (int v = 0; v < kKeyVectors; ++v) scores[v] = Floats{};
      products[q] = {tile[q].channels, scores};
    }
    return products;
  }

  void score(const Block& block, const Query* tile, Size count, Floats* scores, Size stride) const {
    auto products = scoring(tile, count, scores, stride);
    if (!block.size) return;
    for_key_parts(block, [&](const Rows<Format>& keys, Size channel, Size to_values) {
      keys.multiply_transposed(products.data(), count, channel, to_values);
    });
  }

  // Adds a whole block of the cache, whose first position is `start`.
  void add_stored(const Block& block, Size start, Query* tile, Size count) const {
    Floats scores[kTileQueries * kKeyVectors];
    score(block, tile, count, scores, kKeyVectors);
    add_cached<Format>(scores, block.values, start, tile, count);
  }

  // As `add_stored`, for many queries. The block is transposed and widened once for all of them.
  void add_widened(const Block& block, Size start, Query* asked, const Tiles& tiles) const {
    Size key_rows = channels() + kLanes;
    Floats* keys = scratch<Floats, Block>(key_rows * kKeyVectors + kKeys * vectors());
    Floats* values = keys + key_rows * kKeyVectors;
    const float **by_channel = scratch<const float*, Block>(channels()), *by_key[kKeys];
    for_key_parts(block, [&](const Rows<Format>& part, Size channel, Size to_values) {
      part.write_transposed(keys + channel * kKeyVectors, kKeyVectors, to_values);
    });
    for (Size c = 0; c < channels(); ++c) by_channel[c] = reinterpret_cast<const float*>(keys + c * kKeyVectors);
    for (Size k = 0, width = dim; k < kKeys; ++k) {
      by_key[k] = reinterpret_cast<const float*>(values);
      for (Size d = 0; d < width; d += kLanes) *values++ = first_values<Format>(block.values[k] + d, width - d);
    }
    for (Size number = 0; number < tiles.count; ++number) {
      Query* tile = asked + tiles.first(number);
      Size count = tiles.size(number);
      Floats scores[kTileQueries * kKeyVectors];
      Rows<Float32>{by_channel, channels(), kKeys}.multiply(scoring(tile, count, scores, kKeyVectors).data(), count);
      add_cached<Float32>(scores, by_key, start, tile, count);
    }
  }

  template <class Held>
  static Seen<Held> between(const typename Held::Stored* const* values, Size begin, Size end) {
    Seen<Held> seen{};
    for (Size k = std::max<Size>(begin, 0); k < end; ++k) seen.values[k] = values[k], seen.masks[k] = -1;
    return seen;
  }

  template <class Held>
  void add_cached(Floats* scores, const typename Held::Stored* const* values, Size start, Query* tile,
                  Size count) const {
    if (std::all_of(tile, tile + count, [&](const Query& query) { return query.first <= start; })) {
      return add_values(scores, between<Held>(values, 0, kKeys), tile, count);
    }
    for (Query* query = tile; query < tile + count; ++query, scores += kKeyVectors) {
      if (query->first < start + kKeys)
        add_values(scores, between<Held>(values, query->first - start, kKeys), query, 1);
    }
  }

  // Adds a block's values to queries that all see the same keys. Their scores are `kKeyVectors` apart.
  template <class Held>
  void add_values(Floats* scores, const Seen<Held>& seen, Query* tile, Size count) const {
    RowProduct products[kTileQueries];
    for (Size q = 0; q < count; ++q, scores += kKeyVectors) {
      tile[q].softmax.weigh(scores, seen.masks, softcap, vectors());
      products[q] = {reinterpret_cast<const float*>(scores), tile[q].softmax.sum};
    }
    Rows<Held>{seen.values, kKeys, dim}.multiply(products, count);
  }

  // Each query fills up the cache's `last` block with the further tokens that it sees, and then writes its output.
  void finish(Size head, const Block& last, Size length, Query* tile, Size count) const {
    Size stride = (1 + ceil_div(columns(), kKeys)) * kKeyVectors, start = length / kKeys * kKeys;
    Floats* by_query = scratch<Floats, Softmax>(count * stride);
    const Stored** further_values = scratch<const Stored*, Softmax>(columns());
    score(last, tile, count, by_query, stride);
    for (Size first = 0; first < columns(); first += kKeys) {
      Block further = further_block(head, first);
      score(further, tile, count, by_query + (kKeys + first) / kLanes, stride);
      std::copy_n(further.values, further.size, further_values + first);
    }
    for (Query* query = tile; query < tile + count; ++query, by_query += stride) {
      float* scores = reinterpret_cast<float*>(by_query);
      Seen<Format> seen = between<Format>(last.values, query->first - start, last.size);
      bool is_begun = std::max(query->first, start) < length;
      Size position = std::max(length, query->first);  // A window may hide the first further tokens.
      for (Size column = 0, end = columns(); column < end; ++column) {
        if (!query->visible[column]) continue;
        scores[position % kKeys] = scores[kKeys + column];
        seen.set(position % kKeys, further_values[column]);
        if ((is_begun = ++position % kKeys)) continue;
        add_values(by_query, seen, query, 1);
        seen = {};
      }
      if (is_begun) add_values(by_query, seen, query, 1);
      Softmax& softmax = query->softmax;
      for (Size v = 0; v < vectors(); ++v) softmax.sum[v] /= total(softmax.mass);
      std::memcpy(query->output, softmax.sum, dim * sizeof(float));
    }
  }
};

}  // namespace mcsd
