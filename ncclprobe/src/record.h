// What the wrappers share.
#pragma once

#include "communicators.h"
#include "real.h"

#pragma GCC visibility push(hidden)
namespace probe {

// Null if this call is only to be forwarded.
inline Ring* ring_for_call() { return t_thread.inside ? nullptr : active_ring(); }

// Records a call that transfers nothing and has just returned.
inline void record_event(Ring& ring, Op op, const Communicator* communicator, int64_t start_ns,
                         ncclResult_t result) {
  const int64_t end_ns = now_ns();
  const auto error = static_cast<uint16_t>(accepted(result) ? 0 : result);
  ring.push({communicator ? communicator->id : 0, 0, 0, start_ns, end_ns, end_ns - start_ns, -1, op,
             Clock::kEnqueue, error});
}

}  // namespace probe
#pragma GCC visibility pop
