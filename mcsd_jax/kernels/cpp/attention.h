// Attention to a cached prefix and to masked further tokens, read where they lie.
//
// A query takes its keys in the order of the text, in blocks that start at multiples of 32 positions, whether a key
// lies in the cache or among the further tokens. So its result is the same to the bit in any tree, batch or prefill
// chunk.
#pragma once

#include "formats.h"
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
    Size tiles = ceil_div(group * tokens, kQueries);
    parallel_for(pool, batch * kv_heads * tiles, 1, [&](Size begin, Size end) {
      for (Size task = begin; task < end; ++task) attend(task / tiles, task % tiles * kQueries);
    });
  }

 private:
  // A task is a few queries of one head, which share each block of its keys. Channels are taken a chunk at a time.
  static constexpr int kQueries = 16, kKeys = 32, kChunk = 64;
  static constexpr int kKeyVectors = kKeys / kLanes, kChunkVectors = kChunk / kLanes;

  // A softmax-weighted sum over the keys seen so far, with weights relative to `peak`.
  struct Query {
    Size token;
    Floats *vector, *sum, mass{};
    float peak = std::numeric_limits<float>::lowest();
  };

  struct Block {
    Floats *keys, *values;  // [kKeys, vectors]
    int32_t seen[kKeys];    // all bits set, for each key that the query at hand sees
  };

  static Size vectors_for(Size channels) { return ceil_div(channels, kChunk) * kChunkVectors; }
  Size vectors() const { return vectors_for(dim) + vectors_for(rotary_dim); }

  void attend(Size head, Size first_query) const {
    Size row = head / kv_heads, count = std::min<Size>(kQueries, group * tokens - first_query), n = vectors();
    Size offset = head * group * tokens + first_query, room = 2 * (2 * kKeys + count) * n;
    Floats* memory = scratch<Floats, Attention>(room);
    std::fill_n(memory, room, Floats{});
    Block block{memory, memory + kKeys * n, {}}, spare{memory + 2 * kKeys * n, memory + 3 * kKeys * n, {}};
    if (rotary_dim) block.values = block.keys, spare.values = spare.keys;
    Query asked[kQueries];
    Size length = std::max<Size>(lengths[row], 0), earliest = length;
    for (Size q = 0; q < count; ++q) {
      Floats* vector = memory + 2 * (2 * kKeys + q) * n;
      asked[q] = {row * tokens + (first_query + q) % tokens, vector, vector + n};
      const float* given = queries + (offset + q) * (dim + rotary_dim);
      std::memcpy(vector, given, dim * sizeof(float));
      std::memcpy(vector + vectors_for(dim), given + dim, rotary_dim * sizeof(float));
      if (sinks) asked[q].peak = sinks[head % kv_heads * group + (first_query + q) / tokens], asked[q].mass[0] = 1;
      earliest = std::clamp<Size>(firsts[asked[q].token], 0, earliest);
    }

    earliest = std::max(earliest, length - cached.slots);
    auto see_cached = [&](const Query& query, Size start) {
      Size first = std::max<Size>(firsts[query.token], earliest);
      for (int k = 0; k < kKeys; ++k) block.seen[k] = -(start + k >= first && start + k < length);
      return first < std::min(start + kKeys, length);
    };
    for (Size start = earliest / kKeys * kKeys; start < length; start += kKeys) {
      Size position = std::max(start, earliest), end = std::min(start + kKeys, length);
      for (Size held = position % cached.slots; position < end;
           ++position, held = held + 1 < cached.slots ? held + 1 : 0)
        fetch(cached, head, held, block, position - start);
      for (Size q = 0; end == start + kKeys && q < count; ++q) {
        if (see_cached(asked[q], start)) add_block(block, kKeys, asked[q]);
      }
    }

    // `block` now holds the cache's last, partial block. Each query fills it up with the further tokens that it sees.
    Size columns = pending.slots + own.slots;
    for (Size q = 0; q < count; ++q) {
      Query& query = asked[q];
      bool is_begun = see_cached(query, length / kKeys * kKeys) && length % kKeys;
      Block* into = is_begun ? &block : &spare;
      Size position = std::max<Size>(length, firsts[query.token]);  // A window may hide the first further tokens.
      std::fill_n(spare.seen, kKeys, 0);
      for (Size column = 0; column < columns; ++column) {
        if (!visible[query.token * columns + column]) continue;
        bool is_own = column >= pending.slots;
        fetch(is_own ? own : pending, head, column - is_own * pending.slots, *into, position % kKeys);
        into->seen[position % kKeys] = -1;
        if ((is_begun = ++position % kKeys)) continue;
        add_block(*into, kKeys, query);
        into = &spare;
        std::fill_n(spare.seen, kKeys, 0);
      }
      if (is_begun) add_block(*into, position % kKeys, query);
      for (Size i = 0; i < n; ++i) query.sum[i] /= total(query.mass);
      std::memcpy(outputs + (offset + q) * dim, query.sum, dim * sizeof(float));
    }
  }

  // Puts the key and value at `index` of `source` in row `k` of a block.
  INLINE void fetch(const KeyValues& source, Size head, Size index, Block& block, Size k) const {
    Size at = head * source.slots + index, key_dim = rotary_dim ? rotary_dim : dim;
    widen(source.keys + at * key_dim, key_dim, block.keys + (k + 1) * vectors() - vectors_for(key_dim));
    widen(source.values + at * dim, dim, block.values + k * vectors());
  }

  // Also fetches the same row of the next block.
  static INLINE void widen(const Stored* __restrict row, Size dim, Floats* vectors) {
    for (Size d = 0; d < dim; d += kLineBytes / sizeof *row) prefetch(uintptr_t(row + d) + kKeys * dim * sizeof *row);
    Size d = 0;
    for (; d + kChunk <= dim; d += kChunk, vectors += kChunkVectors) {
      UNROLL for (int c = 0; c < kChunkVectors; ++c) vectors[c] = Format::values(row + d + c * kLanes);
    }
    for (; d < dim; d += kLanes) *vectors++ = first_values<Format>(row + d, dim - d);
  }

  // It is not inlined, since two copies might be contracted to other multiply-adds, and round differently.
  [[gnu::noinline]] void add_block(const Block& block, int size, Query& query) const {
    Size n = vectors(), used = ceil_div(size, kLanes);
    Floats scores[kKeyVectors], peaks = Floats{} + query.peak;
    for (Size v = 0; v < used; ++v) {
      Floats products[kLanes] = {};
      for (Size i = 0; i < n; ++i) {
        const Floats* keys = block.keys + v * kLanes * n + i;
        UNROLL for (int k = 0; k < kLanes; ++k) products[k] += query.vector[i] * keys[k * n];
      }
      scores[v] = totals(products);
      for (int k = 0; softcap && k < kLanes; ++k) scores[v][k] = softcap * std::tanh(scores[v][k] / softcap);
      peaks = (load<Ints>(block.seen + v * kLanes) & (scores[v] > peaks)) ? scores[v] : peaks;
    }
    float before = query.peak;
    for (int lane = 0; lane < kLanes; ++lane) query.peak = std::max(query.peak, peaks[lane]);
    Floats shrink = exponential(Floats{} + (before - query.peak));
    query.mass *= shrink;
    float weights[kKeys];
    for (Size v = 0; v < used; ++v) {
      Floats some = Floats(Ints(exponential(scores[v] - query.peak)) & load<Ints>(block.seen + v * kLanes));
      query.mass += some;
      store(some, weights + v * kLanes, sizeof some);
    }
    for (Size i = 0, end = vectors_for(dim); i < end; i += kChunkVectors) {
      Floats sum[kChunkVectors];
      UNROLL for (int c = 0; c < kChunkVectors; ++c) sum[c] = query.sum[i + c] * shrink;
      for (int k = 0; k < size; ++k) {
        if (!block.seen[k]) continue;  // a weight of 0 would not hide a NaN
        UNROLL for (int c = 0; c < kChunkVectors; ++c) sum[c] += weights[k] * block.values[k * n + i + c];
      }
      UNROLL for (int c = 0; c < kChunkVectors; ++c) query.sum[i + c] = sum[c];
    }
  }
};

}  // namespace mcsd
