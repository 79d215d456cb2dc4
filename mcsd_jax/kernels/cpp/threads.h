// Sharing a loop among the threads of a pool.
#pragma once

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "vectors.h"

namespace mcsd {

// Calls `body(begin, end)` on ranges that cover 0 to `count`. They shrink to `grain`, so that threads end together.
//
// Each thread goes through a share of its own, which keeps its reads of memory in one stream, and then helps with the
// others. The caller is one of the threads, so a busy pool delays nothing. A helper that starts late finds nothing
// left.
template <class Pool, class Body>
void parallel_for(Pool& pool, Size count, Size grain, const Body& body) {
  Size threads = std::min<Size>(pool.num_threads(), count / grain);
  if (threads < 2) return body(0, count);

  struct alignas(kLineBytes) Share {
    std::atomic<Size> taken{0}, done{0};
  };
  auto shares = std::make_shared<std::vector<Share>>(threads);
  Size size = ceil_div(count, threads * grain) * grain;
  auto length = [=](Size share) { return std::clamp<Size>(count - share * size, 0, size); };
  auto work = [=, &body](Size own) {
    for (Size turn = 0; turn < threads; ++turn) {
      Size number = (own + turn) % threads;
      Share& share = (*shares)[number];
      for (Size begin = share.taken, last = length(number); begin < last;) {
        Size end = std::min(begin + ceil_div(last - begin, 3 * grain) * grain, last);
        if (!share.taken.compare_exchange_weak(begin, end)) continue;
        body(number * size + begin, number * size + end);
        share.done += end - begin;
        begin = share.taken;
      }
    }
  };
  for (Size helper = 1; helper < threads; ++helper) pool.Schedule([=] { work(helper); });
  work(0);
  for (Size number = 0, spins = 0; number < threads; ++number) {
    // The last range ends sooner than a call of the system would.
    while ((*shares)[number].done < length(number)) {
      if (++spins > 1 << 14) std::this_thread::yield();
    }
  }
}

// Room for `count` items, which the calling thread keeps for its next call with the same `Tag`.
template <class Item, class Tag>
Item* scratch(Size count) {
  thread_local std::unique_ptr<Item[]> items;
  thread_local Size room = 0;
  if (count > room) items.reset(new Item[room = count]);
  return items.get();
}

}  // namespace mcsd
