// What the probe knows of each communicator. It never looks behind NCCL's handle.
#pragma once

#include "nccl_api.h"
#include "ring.h"
#include "table.h"

#pragma GCC visibility push(hidden)
namespace probe {

// In place of an id that all members share, where none can be derived.
constexpr uint64_t kUnidentified = 0;

// Entries are never freed, because one thread may abort a communicator that another is using.
struct Communicator {
  uint64_t id;
  bool identified;
  Clock clock;
  int rank;
  int size;
  Lane* collectives;
  Word splits;
  Word origin;
  // Where NCCL will store the handle of a child that is still being made.
  std::atomic<ncclComm_t*> expected_at;
};

uint64_t mix(uint64_t seed, uint64_t value);

// `origin` is a hash of what the members all passed to make the communicator. The id also counts
// earlier ones of the same origin. Null if the pool is used up.
Communicator* new_communicator(uint64_t origin, Clock clock);

// Tells the agent that this process is a member.
void publish(Ring& ring, Communicator& communicator, int rank, int size);

void bind_handle(ncclComm_t handle, Communicator& communicator);

// For a handle whose rank and size only NCCL knows: asks it, then publishes and binds.
void introduce(Ring& ring, ncclComm_t handle, Communicator& communicator);

// Drops a handle, which NCCL may then reuse. Returns what it stood for, if known.
Communicator* forget(ncclComm_t handle);

extern Table<Communicator, 13> g_by_handle;
Communicator* adopt(Ring& ring, ncclComm_t handle);

inline Communicator* communicator_of(Ring& ring, ncclComm_t handle) {
  Communicator* known = g_by_handle.get(reinterpret_cast<uintptr_t>(handle));
  return known ? known : adopt(ring, handle);
}

Lane* peer_lane(Ring& ring, const Communicator& communicator, LaneKind kind, int peer);

// Null if the call cannot be counted.
inline Lane* lane_of(Ring& ring, const Communicator& communicator, Op op, int peer) {
  if (op != Op::kSend && op != Op::kRecv) return communicator.collectives;
  return peer_lane(ring, communicator, op == Op::kSend ? LaneKind::kSend : LaneKind::kRecv, peer);
}

}  // namespace probe
#pragma GCC visibility pop
