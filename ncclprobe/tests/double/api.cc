// NCCL's functions. Only one thread at a time may make or end communicators.
#include <sys/mman.h>
#include <sys/random.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>

#include "../calls.h"
#include "double.h"

namespace {

constexpr auto kInvalidArgument = static_cast<ncclResult_t>(4);
constexpr auto kInvalidUsage = static_cast<ncclResult_t>(5);
constexpr int kBlockingOffset = 16;  // In ncclConfig_t.

std::map<ncclComm_t, Comm> g_comms;
// Children of non-blocking communicators, made when the caller next asks how they are doing.
std::vector<std::function<void()>> g_unready;

thread_local struct {
  int depth = 0;
  ncclResult_t error = ncclSuccess;
  std::vector<Task> tasks;
  std::vector<std::function<void()>> children;
} t_group;

Comm* find(ncclComm_t handle) { return g_comms.count(handle) ? &g_comms[handle] : nullptr; }

// Handles point to unreadable memory, and the lowest free one is used again.
ncclComm_t create(uint64_t hash, int rank, int size, bool blocking) {
  static void* unreadable = mmap(nullptr, 1 << 20, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char* address = static_cast<char*>(unreadable);
  while (find(reinterpret_cast<ncclComm_t>(address))) address += 64;
  arrive(hash, rank, getenv("RANK") ? atoi(getenv("RANK")) : rank);
  const std::vector<int64_t> members = meet(hash, size);
  const auto handle = reinterpret_cast<ncclComm_t>(address);
  const std::vector<uint64_t> zeros(size);
  g_comms[handle] = {hash,  rank, {members.begin(), members.end()}, blocking, nullptr, 0, 0,
                     zeros, zeros};
  profiler_init(g_comms[handle]);
  return handle;
}

ncclResult_t enqueue(const char* function, size_t count, int datatype, int peer,
                     ncclComm_t handle) {
  Comm* comm = find(handle);
  if (!comm || peer >= static_cast<int>(comm->members.size())) {
    if (t_group.depth) t_group.error = kInvalidArgument;
    return kInvalidArgument;
  }
  Task task{function, 0, comm->members, comm->rank, peer, count, datatype, comm->profiler_context};
  if (peer < 0) {
    task.meeting = combine(combine(comm->hash, 0), comm->collectives++);
  } else {
    const bool sends = !strcmp(function, "Send");
    const int from = sends ? comm->rank : peer, to = sends ? peer : comm->rank;
    const uint64_t route = combine(combine(comm->hash, 1), from * 256 + to);
    task.meeting = combine(route, (sends ? comm->sent : comm->received)[peer]++);
    task.members = {comm->members[from], comm->members[to]};
    task.place = !sends;
  }
  if (t_group.depth) {
    t_group.tasks.push_back(task);
    return ncclSuccess;
  }
  launch({task});
  return comm->blocking ? ncclSuccess : ncclInProgress;
}

ncclResult_t make_child(const Comm& parent, ncclComm_t* out, std::function<void()> make) {
  *out = nullptr;
  if (t_group.depth) {
    t_group.children.push_back(make);
  } else if (parent.blocking) {
    make();
  } else {
    g_unready.push_back(make);
    return ncclInProgress;
  }
  return ncclSuccess;
}

ncclResult_t answer(bool valid) { return valid ? ncclSuccess : kInvalidArgument; }

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) { return *version = 23007, ncclSuccess; }
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) { return answer(getrandom(id, sizeof *id, 0) > 0); }
ncclResult_t ncclGroupStart() { return ++t_group.depth, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  if (!t_group.depth) return kInvalidUsage;
  if (--t_group.depth) return ncclSuccess;
  const auto group = t_group;
  t_group = {};
  if (group.error) return group.error;
  for (const auto& make : group.children) make();
  if (!group.tasks.empty()) launch(group.tasks);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* out, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  int blocking = 1;
  if (config) memcpy(&blocking, reinterpret_cast<char*>(config) + kBlockingOffset, sizeof blocking);
  uint64_t hash = 0;
  for (char byte : id.internal) hash = combine(hash, byte);
  *out = create(hash, rank, size, blocking);
  return blocking ? ncclSuccess : ncclInProgress;
}

ncclResult_t ncclCommInitRank(ncclComm_t* out, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(out, size, id, rank, nullptr);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* out, int size, int rank, int, ncclUniqueId* ids,
                                      ncclConfig_t* config) {
  return ncclCommInitRankConfig(out, size, ids[0], rank, config);
}

ncclResult_t ncclCommSplit(ncclComm_t handle, int color, int key, ncclComm_t* out, ncclConfig_t*) {
  Comm* parent = find(handle);
  if (!parent) return kInvalidArgument;
  const uint64_t meeting = combine(combine(parent->hash, 2), parent->children++);
  const int64_t mine = (int64_t{color + 1} << 32) + (key << 8) + parent->rank;
  arrive(meeting, parent->rank, mine);
  return make_child(*parent, out, [=] {
    int rank = 0, size = 0;
    for (int64_t other : meet(meeting, parent->members.size())) {
      size += other >> 32 == mine >> 32;
      rank += other >> 32 == mine >> 32 && other < mine;
    }
    if (color >= 0) *out = create(combine(meeting, color), rank, size, parent->blocking);
  });
}

ncclResult_t ncclCommShrink(ncclComm_t handle, int* excluded, int count, ncclComm_t* out,
                            ncclConfig_t*, int) {
  Comm* parent = find(handle);
  if (!parent) return kInvalidArgument;
  std::sort(excluded, excluded + count);
  uint64_t hash = combine(parent->hash, 3);
  int rank = parent->rank;
  for (int index = 0; index < count; ++index) {
    hash = combine(hash, excluded[index]);
    rank -= excluded[index] < parent->rank;
  }
  const int size = parent->members.size() - count;
  return make_child(*parent, out, [=] { *out = create(hash, rank, size, parent->blocking); });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* state) {
  for (const auto& make : g_unready) make();
  if (!g_unready.empty()) g_unready.clear();
  return *state = ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t handle, int* size) {
  if (Comm* comm = find(handle)) *size = comm->members.size();
  return answer(find(handle));
}

ncclResult_t ncclCommUserRank(const ncclComm_t handle, int* rank) {
  if (Comm* comm = find(handle)) *rank = comm->rank;
  return answer(find(handle));
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) { return answer(find(handle)); }
ncclResult_t ncclCommDestroy(ncclComm_t handle) { return answer(!handle || g_comms.erase(handle)); }
ncclResult_t ncclCommAbort(ncclComm_t handle) { return ncclCommDestroy(handle); }

#define COLLECTIVE(name, ...)                                                                 \
  ncclResult_t nccl##name(const void*, void*, size_t count, ncclDataType_t type, __VA_ARGS__, \
                          cudaStream_t) {                                                     \
    return enqueue(#name, count, type, -1, comm);                                             \
  }
COLLECTIVE(AllReduce, ncclRedOp_t, ncclComm_t comm)
COLLECTIVE(ReduceScatter, ncclRedOp_t, ncclComm_t comm)
COLLECTIVE(Reduce, ncclRedOp_t, int, ncclComm_t comm)
COLLECTIVE(AllGather, ncclComm_t comm)
COLLECTIVE(AlltoAll, ncclComm_t comm)
COLLECTIVE(Broadcast, int, ncclComm_t comm)
COLLECTIVE(Gather, int, ncclComm_t comm)

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

// As in NCCL up to 2.23, these open a group of their own.
ncclResult_t ncclSend(const void*, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t) {
  ncclGroupStart();
  const ncclResult_t result = enqueue("Send", count, type, peer, comm);
  ncclGroupEnd();
  return result;
}

ncclResult_t ncclRecv(void*, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t) {
  ncclGroupStart();
  const ncclResult_t result = enqueue("Recv", count, type, peer, comm);
  ncclGroupEnd();
  return result;
}
}
