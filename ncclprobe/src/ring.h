// The process's ring in shared memory: any number of writing threads, and the agent as its reader.
#pragma once

#include <time.h>

#include "format.h"

#pragma GCC visibility push(hidden)
namespace probe {

constexpr auto kRelaxed = std::memory_order_relaxed;
constexpr auto kAcquire = std::memory_order_acquire;
constexpr auto kRelease = std::memory_order_release;

inline int64_t now_ns() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

// The file itself, as mapped.
struct Ring {
  static constexpr uint64_t kLanes = 4096;
  static constexpr uint64_t kRecords = 32768;

  Header header;
  Lane lanes[kLanes];
  Record records[kRecords];

  void push(const Call& call) {
    uint64_t head;
    for (;;) {
      // In this order the tail cannot be ahead of the head.
      const uint64_t tail = header.tail.load(kAcquire);
      head = header.head.load(kRelaxed);
      if (head - tail >= kRecords) {
        header.dropped.fetch_add(1, kRelaxed);
        return;
      }
      if (header.head.compare_exchange_weak(head, head + 1, kRelaxed)) break;
    }
    Record& record = records[head % kRecords];
    record.call = call;
    record.commit.store(head + 1, kRelease);
  }

  // A blank lane, to be marked ready once filled in. Null if none is left.
  Lane* reserve_lane();
};

extern std::atomic<Ring*> g_ring;
Ring* open_ring();

// Null if calls are only forwarded. The environment is read at the first use and not at load,
// because a worker may be forked from a process that has no rank yet.
inline Ring* active_ring() {
  Ring* ring = g_ring.load(kAcquire);
  return ring ? ring : open_ring();
}

}  // namespace probe
#pragma GCC visibility pop
