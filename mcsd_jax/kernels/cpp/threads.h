// Sharing a loop among the threads of a pool.
#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "vectors.h"

namespace mcsd {

// Calls `body(begin, end)` on ranges that cover 0 to `count`. They shrink to `grain`, so that threads end together.
//
// The caller takes ranges too, so a busy pool delays nothing. A helper that starts late finds none left.
template <class Pool, class Body>
void parallel_for(Pool& pool, Size count, Size grain, const Body& body) {
  Size threads = std::min<Size>(pool.num_threads(), count / grain);
  if (threads < 2) return body(0, count);

  struct Progress {
    std::atomic<Size> taken{0}, done{0};
  };
  auto progress = std::make_shared<Progress>();
  auto work = [=, &body] {
    for (Size begin = progress->taken; begin < count;) {
      Size end = std::min(begin + ceil_div(count - begin, 2 * threads * grain) * grain, count);
      if (!progress->taken.compare_exchange_weak(begin, end)) continue;
      body(begin, end);
      progress->done += end - begin;
      begin = progress->taken;
    }
  };
  for (Size helper = 1; helper < threads; ++helper) pool.Schedule(decltype(work)(work));
  work();
  while (progress->done < count) std::this_thread::yield();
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
