// Switching the profiler plugin's events on and off.
#pragma once

#include "profiler_api.h"
#include "ring.h"

#pragma GCC visibility push(hidden)
namespace probe {

// NCCL's mask of wanted events, which it reads at every enqueue. Null unless it loaded the plugin.
extern std::atomic<int*> g_event_mask;

// While the mask is zero NCCL never calls the plugin, so the wrappers pass on the agent's wish.
inline void follow_timing_switch(const Ring& ring) {
  int* mask = g_event_mask.load(kAcquire);
  if (!mask) return;
  const int wanted = ring.header.device_timing.load(kRelaxed) ? kTimedEvents : 0;
  if (__atomic_load_n(mask, __ATOMIC_RELAXED) != wanted) {
    __atomic_store_n(mask, wanted, __ATOMIC_RELAXED);
  }
}

}  // namespace probe
#pragma GCC visibility pop
