// Attention to a cached prefix and to masked further tokens, read where they lie.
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

  Size vectors() const { return ceil_div(dim, kChunk) * kChunkVectors; }

  void attend(Size head, Size first_query) const {
    Size row = head / kv_heads, count = std::min<Size>(kQueries, group * tokens - first_query), n = vectors();
    Size offset = (head * group * tokens + first_query) * dim, room = 2 * (kKeys + count) * n;
    Floats* memory = scratch<Floats, Attention>(room);
    std::fill_n(memory, room, Floats{});
    Block block{memory, memory + kKeys * n, {}};
    Query asked[kQueries];
    Size length = std::max<Size>(lengths[row], 0), earliest = length;
    for (Size q = 0; q < count; ++q) {
      Floats* vector = memory + 2 * (kKeys + q) * n;
      asked[q] = {row * tokens + (first_query + q) % tokens, vector, vector + n};
      std::memcpy(vector, queries + offset + q * dim, dim * sizeof(float));
      earliest = std::clamp<Size>(firsts[asked[q].token], 0, earliest);
    }

    auto read = [&](const KeyValues& source, Size begin, Size end, auto sees) {
      for (Size slot = begin; slot < end; slot += kKeys) {
        int size = std::min<Size>(kKeys, end - slot);
        for (Size k = 0, held = slot % source.slots; k < size; ++k, held = held + 1 < source.slots ? held + 1 : 0) {
          Size at = (head * source.slots + held) * dim;
          widen(source.keys + at, block.keys + k * n);
          widen(source.values + at, block.values + k * n);
        }
        std::fill(block.seen + size, block.seen + kKeys, 0);
        for (Size q = 0; q < count; ++q) {
          for (int k = 0; k < size; ++k) block.seen[k] = -sees(asked[q].token, slot + k);
          add_block(block, size, asked[q]);
        }
      }
    };
    Size columns = pending.slots + own.slots;
    earliest = std::max(earliest, length - cached.slots);
    read(cached, earliest, length, [&](Size token, int slot) { return slot >= firsts[token]; });
    read(pending, 0, pending.slots, [&](Size token, Size slot) { return visible[token * columns + slot]; });
    read(own, 0, own.slots, [&](Size token, Size slot) { return visible[token * columns + pending.slots + slot]; });

    for (Size q = 0; q < count; ++q) {
      for (Size i = 0; i < n; ++i) asked[q].sum[i] /= total(asked[q].mass);
      std::memcpy(outputs + offset + q * dim, asked[q].sum, dim * sizeof(float));
    }
  }

  // Also fetches the same row of the next block.
  INLINE void widen(const Stored* __restrict row, Floats* vectors) const {
    for (Size d = 0; d < dim; d += kLineBytes / sizeof *row) prefetch(uintptr_t(row + d) + kKeys * dim * sizeof *row);
    Size d = 0;
    for (; d + kChunk <= dim; d += kChunk, vectors += kChunkVectors) {
      UNROLL for (int c = 0; c < kChunkVectors; ++c) vectors[c] = Format::values(row + d + c * kLanes);
    }
    for (; d < dim; d += kLanes) *vectors++ = first_values<Format>(row + d, dim - d);
  }

  void add_block(const Block& block, int size, Query& query) const {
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
    for (Size i = 0; i < n; i += kChunkVectors) {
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
