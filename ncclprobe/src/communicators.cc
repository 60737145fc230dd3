#include "communicators.h"

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>

#include "notice.h"
#include "real.h"

namespace probe {

Table<Communicator, 13> g_by_handle;

namespace {

constexpr uint64_t kPoolSize = 4096;
Communicator g_pool[kPoolSize];
Word g_pool_used;
Table<Lane, 13> g_peer_lanes;
static_assert(kPoolSize < decltype(g_by_handle)::kSlots);
static_assert(Ring::kLanes < decltype(g_peer_lanes)::kSlots);

uint64_t pool_used() { return std::min(g_pool_used.load(), kPoolSize); }

void fill(Lane& lane, const Ring& ring, const Communicator& owner, LaneKind kind, int peer) {
  lane.communicator = owner.id;
  lane.rank = static_cast<int32_t>(ring.header.rank);
  lane.group_rank = owner.rank;
  lane.size = owner.identified ? owner.size : 0;
  lane.peer = peer;
  lane.kind = kind;
  lane.clock = static_cast<uint32_t>(owner.clock);
  lane.ready.store(1, kRelease);
}

// The caller's variable may be gone by now, so the kernel reads it: that cannot crash.
bool holds(ncclComm_t* variable, ncclComm_t handle) {
  ncclComm_t value = nullptr;
  const iovec to{&value, sizeof value}, from{variable, sizeof value};
  return process_vm_readv(getpid(), &to, 1, &from, 1, 0) > 0 && value == handle;
}

// The child still being made that this handle must be. Null if there is none, or no telling.
Communicator* claim_expected(ncclComm_t handle) {
  Communicator *last = nullptr, *last_match = nullptr;
  int expected = 0, matches = 0;
  for (uint64_t index = 0; index < pool_used(); ++index) {
    ncclComm_t* variable = g_pool[index].expected_at.load();
    if (!variable) continue;
    ++expected;
    last = &g_pool[index];
    if (holds(variable, handle)) {
      ++matches;
      last_match = last;
    }
  }
  Communicator* child = matches == 1 ? last_match : expected == 1 ? last : nullptr;
  return child && child->expected_at.exchange(nullptr) ? child : nullptr;
}

bool ask_nccl(ncclComm_t handle, int& rank, int& size) {
  static Real<ncclResult_t(ncclComm_t, int*)> count("ncclCommCount"), user_rank("ncclCommUserRank");
  return unobserved([&] { return count(handle, &size); }) == ncclSuccess &&
         unobserved([&] { return user_rank(handle, &rank); }) == ncclSuccess;
}

}  // namespace

uint64_t mix(uint64_t seed, uint64_t value) {
  uint64_t bits = seed * 0x9e3779b97f4a7c15 + value + 1;
  for (int round = 0; round < 2; ++round) bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93;
  return bits ^ bits >> 32;
}

Communicator* new_communicator(uint64_t origin, Clock clock) {
  const uint64_t index = g_pool_used.fetch_add(1);
  if (index == kPoolSize) notice("too many communicators; new ones are recorded without an id");
  if (index >= kPoolSize) return nullptr;
  Communicator& made = g_pool[index];
  made.clock = clock;
  made.identified = origin != kUnidentified;
  if (made.identified) {
    const auto same = [&](const Communicator& other) { return other.origin == origin; };
    made.id = mix(origin, std::count_if(g_pool, g_pool + index, same));
    made.origin = origin;
  } else {
    made.id = mix(mix(getpid(), now_ns()), index);
  }
  return &made;
}

void publish(Ring& ring, Communicator& communicator, int rank, int size) {
  communicator.rank = rank;
  communicator.size = size;
  communicator.collectives = ring.reserve_lane();
  if (Lane* lane = communicator.collectives) {
    fill(*lane, ring, communicator, LaneKind::kCollective, -1);
  }
}

void bind_handle(ncclComm_t handle, Communicator& communicator) {
  g_by_handle.claim(reinterpret_cast<uintptr_t>(handle)).store(&communicator, kRelease);
}

void introduce(Ring& ring, ncclComm_t handle, Communicator& communicator) {
  int rank = 0, size = 0;
  if (!ask_nccl(handle, rank, size)) communicator.identified = false;
  publish(ring, communicator, rank, size);
  bind_handle(handle, communicator);
}

Communicator* adopt(Ring& ring, ncclComm_t handle) {
  int rank = 0, size = 0;
  // NCCL refuses to answer for a communicator that is not ready. The next call asks again.
  if (!handle || g_pool_used.load() > kPoolSize || !ask_nccl(handle, rank, size)) return nullptr;
  Communicator* communicator = claim_expected(handle);
  if (!communicator) communicator = new_communicator(kUnidentified, Clock::kEnqueue);
  if (!communicator) return nullptr;
  publish(ring, *communicator, rank, size);
  bind_handle(handle, *communicator);
  return communicator;
}

Communicator* forget(ncclComm_t handle) {
  if (!handle) return nullptr;
  const auto key = reinterpret_cast<uintptr_t>(handle);
  return g_by_handle.get(key) ? g_by_handle.claim(key).exchange(nullptr) : claim_expected(handle);
}

Lane* peer_lane(Ring& ring, const Communicator& communicator, LaneKind kind, int peer) {
  if (peer < 0 || peer >= communicator.size) return nullptr;
  const uint64_t index = &communicator - g_pool;
  const uint64_t key = index << 34 | static_cast<uint64_t>(peer) << 2 | static_cast<uint64_t>(kind);
  if (Lane* known = g_peer_lanes.get(key)) return known;
  Lane* lane = ring.reserve_lane();
  if (!lane) return nullptr;
  Lane* first = nullptr;
  if (g_peer_lanes.claim(key).compare_exchange_strong(first, lane)) {
    fill(*lane, ring, communicator, kind, peer);
    return lane;
  }
  // Another thread made it. The reader stops at a lane that is not ready, so this one must be.
  fill(*lane, ring, communicator, LaneKind::kMember, -1);
  return first;
}

}  // namespace probe
