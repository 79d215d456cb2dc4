// Sharing a loop among the threads of a pool.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "upcoming.h"

namespace mcsd {

// Waits a moment. Now and then it gives way to other threads, in case there are more of them than cores.
INLINE void spin(Size count) {
  if (count % 256 == 255) std::this_thread::yield();
#if defined(__AVX2__)
  _mm_pause();
#endif
}

// Some of a pool's threads, which stay for a moment after each job in case another follows. Waking a thread takes
// longer than a small model's whole product.
class Helpers {
 public:
  using Job = std::function<void()>;

  // Has about `count` threads call `job`, though any may come late, or never.
  template <class Pool>
  static void offer(Pool& pool, Size count, Job job) {
    static Helpers& all = *new Helpers;  // It is never destroyed, since a helper may outlast `main`.
    all.exchange(std::make_shared<Job>(std::move(job)));
    for (Size present = all.present_; present < count; ++present) {
      ++all.present_;
      pool.Schedule([present, count] { all.help(present + 1, count + 1); });
    }
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::microseconds kPatience{150};

  // Returns the latest job, and puts `next` in its place unless that is null.
  std::shared_ptr<Job> exchange(std::shared_ptr<Job> next) {
    for (Size spins = 0; is_locked_.exchange(true, std::memory_order_acquire); ++spins) spin(spins);
    std::shared_ptr<Job> latest = job_;
    if (next) job_ = std::move(next), ++offers_;
    is_locked_.store(false, std::memory_order_release);
    return latest;
  }

  void help(Size number, Size threads) {
    Upcoming upcoming;
    for (bool has_job = true; has_job;) {
      Size seen = offers_;
      (*exchange(nullptr))();
      Clock::time_point end = Clock::now() + kPatience;
      for (Size spins = 0; offers_ == seen && (spins % 16 || Clock::now() < end); ++spins) {
        if (!upcoming.fetch_some(number, threads)) spin(spins);
      }
      has_job = offers_ != seen;
    }
    --present_;
  }

  std::shared_ptr<Job> job_;
  std::atomic<bool> is_locked_{false};
  std::atomic<Size> offers_{0}, present_{0};
};

// Calls `body(begin, end)` on ranges that cover 0 to `count`. They shrink to `grain`, so that threads end together.
//
// Each thread goes through a share of its own, which keeps its reads of memory in one stream, and then helps with the
// others. The caller is one of the threads, so a busy pool delays nothing. A helper that starts late finds nothing
// left.
template <class Pool>
[[gnu::noinline]] void share_out(Pool& pool, Size count, Size grain, const std::function<void(Size, Size)>& body) {
  Size threads = std::min<Size>(pool.num_threads(), count / grain);
  if (threads < 2) return body(0, count);

  struct alignas(kLineBytes) Share {
    std::atomic<Size> taken{0}, done{0}, arrivals{0};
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
  Helpers::offer(pool, threads - 1, [=] { work(++shares->front().arrivals); });
  work(0);
  for (Size number = 0, spins = 0; number < threads; ++number) {
    while ((*shares)[number].done < length(number)) spin(spins++);
  }
}

// As `share_out`, which is thus compiled only once, and with no copy of `body`.
template <class Pool, class Body>
void parallel_for(Pool& pool, Size count, Size grain, const Body& body) {
  share_out(pool, count, grain, std::cref(body));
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
