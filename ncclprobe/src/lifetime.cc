// Wrappers for the making and ending of communicators. Each derives an id from what all members
// pass alike, because NCCL's own hash is not public in most releases.
#include <cstring>

#include "record.h"

using namespace probe;

namespace {

enum Derivation : uint64_t { kBySplit = 1, kByShrink };
constexpr int kNoColor = -1;

uint64_t origin_of(const ncclUniqueId& id, int size) {
  uint64_t words[sizeof id / sizeof(uint64_t)];
  memcpy(words, &id, sizeof id);
  uint64_t hash = size;
  for (uint64_t word : words) hash = mix(hash, word);
  return hash;
}

uint64_t origin_of(const Communicator* parent, Derivation how, uint64_t detail) {
  return parent && parent->identified ? mix(mix(parent->id, how), detail) : kUnidentified;
}

Communicator* add_member(Ring& ring, ncclComm_t handle, uint64_t origin, int rank, int size) {
  Communicator* made = handle ? new_communicator(origin, Clock::kEnqueue) : nullptr;
  if (made) {
    publish(ring, *made, rank, size);
    bind_handle(handle, *made);
  }
  return made;
}

// These calls store the handle before they return, even if the communicator is not ready.
template <class Forward>
ncclResult_t initialise(ncclComm_t* out, const ncclUniqueId* id, int rank, int size,
                        Forward forward) {
  Ring* ring = ring_for_call();
  if (!ring) return forward();
  const int64_t start_ns = now_ns();
  const ncclResult_t result = unobserved(forward);
  Communicator* made = nullptr;
  if (accepted(result) && out && id)
    made = add_member(*ring, *out, origin_of(*id, size), rank, size);
  record_event(*ring, Op::kCreate, made, start_ns, result);
  return result;
}

// Inside a group, or from a non-blocking parent, the child's handle is stored later. It is then
// recognised when it is first used. `out` is null if this rank gets no child.
template <class Forward>
ncclResult_t derive(Ring& ring, ncclComm_t* out, uint64_t origin, Forward forward) {
  const int64_t start_ns = now_ns();
  const ncclResult_t result = unobserved(forward);
  Communicator* made =
      accepted(result) && out ? new_communicator(origin, Clock::kEnqueue) : nullptr;
  if (made && result == ncclSuccess && !t_thread.group_depth && *out) {
    introduce(ring, *out, *made);
  } else if (made) {
    made->expected_at = out;
  }
  record_event(ring, Op::kCreate, made, start_ns, result);
  return result;
}

template <class Forward>
ncclResult_t change(Op op, ncclComm_t comm, Forward forward) {
  Ring* ring = ring_for_call();
  if (!ring) return forward();
  // Forgotten first: once NCCL has freed the handle, another thread may be given the same one.
  const bool ends = op == Op::kDestroy || op == Op::kAbort;
  const Communicator* known =
      ends ? forget(comm) : g_by_handle.get(reinterpret_cast<uintptr_t>(comm));
  const int64_t start_ns = now_ns();
  const ncclResult_t result = unobserved(forward);
  record_event(*ring, op, known, start_ns, result);
  return result;
}

}  // namespace

extern "C" {

ncclResult_t ncclCommInitRank(ncclComm_t* out, int size, ncclUniqueId id, int rank) {
  DECLARE_REAL(ncclCommInitRank);
  return initialise(out, &id, rank, size, [&] { return real(out, size, id, rank); });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* out, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  DECLARE_REAL(ncclCommInitRankConfig);
  return initialise(out, &id, rank, size, [&] { return real(out, size, id, rank, config); });
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* out, int size, int rank, int id_count,
                                      ncclUniqueId* ids, ncclConfig_t* config) {
  DECLARE_REAL(ncclCommInitRankScalable);
  return initialise(out, id_count > 0 ? ids : nullptr, rank, size,
                    [&] { return real(out, size, rank, id_count, ids, config); });
}

// All members are in this process, so there are no ranks to compare and no id to share.
ncclResult_t ncclCommInitAll(ncclComm_t* out, int size, const int* devices) {
  DECLARE_REAL(ncclCommInitAll);
  Ring* ring = ring_for_call();
  if (!ring) return real(out, size, devices);
  const int64_t start_ns = now_ns();
  const ncclResult_t result = unobserved([&] { return real(out, size, devices); });
  for (int rank = 0; accepted(result) && out && rank < size; ++rank) {
    add_member(*ring, out[rank], kUnidentified, rank, size);
  }
  record_event(*ring, Op::kCreate, nullptr, start_ns, result);
  return result;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* out,
                           ncclConfig_t* config) {
  DECLARE_REAL(ncclCommSplit);
  const auto forward = [&] { return real(comm, color, key, out, config); };
  Ring* ring = ring_for_call();
  if (!ring) return forward();
  // Every member of the parent makes every split, with a colour or without.
  Communicator* parent = communicator_of(*ring, comm);
  const uint64_t number = parent ? parent->splits.fetch_add(1) : 0;
  const uint64_t origin = origin_of(parent, kBySplit, mix(number, color));
  return derive(*ring, color == kNoColor ? nullptr : out, origin, forward);
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int* excluded, int excluded_count, ncclComm_t* out,
                            ncclConfig_t* config, int flags) {
  DECLARE_REAL(ncclCommShrink);
  const auto forward = [&] { return real(comm, excluded, excluded_count, out, config, flags); };
  Ring* ring = ring_for_call();
  if (!ring) return forward();
  uint64_t set = 0;  // A sum, because members may list the ranks in different orders.
  for (int index = 0; excluded && index < excluded_count; ++index) set += mix(0, excluded[index]);
  return derive(*ring, out, origin_of(communicator_of(*ring, comm), kByShrink, set), forward);
}

// Old members need not have the unique id and new ones have no parent, so they share nothing.
ncclResult_t ncclCommGrow(ncclComm_t comm, int size, const ncclUniqueId* id, int rank,
                          ncclComm_t* out, ncclConfig_t* config) {
  DECLARE_REAL(ncclCommGrow);
  const auto forward = [&] { return real(comm, size, id, rank, out, config); };
  Ring* ring = ring_for_call();
  return ring ? derive(*ring, out, kUnidentified, forward) : forward();
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  DECLARE_REAL(ncclCommFinalize);
  return change(Op::kFinalize, comm, [&] { return real(comm); });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  DECLARE_REAL(ncclCommDestroy);
  return change(Op::kDestroy, comm, [&] { return real(comm); });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  DECLARE_REAL(ncclCommAbort);
  return change(Op::kAbort, comm, [&] { return real(comm); });
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags) {
  DECLARE_REAL(ncclCommRevoke);
  return change(Op::kRevoke, comm, [&] { return real(comm, flags); });
}

ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags) {
  DECLARE_REAL(ncclCommSuspend);
  return change(Op::kSuspend, comm, [&] { return real(comm, flags); });
}

ncclResult_t ncclCommResume(ncclComm_t comm) {
  DECLARE_REAL(ncclCommResume);
  return change(Op::kResume, comm, [&] { return real(comm); });
}

}  // extern "C"
