// Prints the thread CPU time of one call, in nanoseconds: bare, through the floor, and through the
// preloaded probe. The floor is the least that any recorder could do: two clock reads and one
// 64-byte write to a ring, with no atomics and no look-up.
#include <dlfcn.h>
#include <fcntl.h>
#include <glob.h>
#include <sys/mman.h>

#include <algorithm>
#include <string>
#include <vector>

#include "calls.h"
#include "ring.h"

using probe::Ring;

namespace {

constexpr int kCallsPerRound = 16384;
constexpr int kRounds = 201;

decltype(ncclAllReduce)* g_bare;
volatile uint64_t g_floor_ring[Ring::kRecords][8];
uint64_t g_floor_head;

__attribute__((noinline)) ncclResult_t floor_all_reduce(size_t count, ncclComm_t comm) {
  const int64_t start_ns = probe::now_ns();
  const ncclResult_t result = g_bare(nullptr, nullptr, count, {}, {}, comm, nullptr);
  const int64_t end_ns = probe::now_ns();
  volatile uint64_t* record = g_floor_ring[g_floor_head++ % Ring::kRecords];
  record[0] = g_floor_head;
  record[1] = reinterpret_cast<uintptr_t>(comm);
  record[2] = record[3] = count;
  record[4] = start_ns;
  record[5] = record[6] = end_ns;
  record[7] = result;
  return result;
}

template <class Call>
double time_per_call(Call call) {
  timespec start, end;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
  for (int index = 0; index < kCallsPerRound; ++index) call();
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &end);
  return ((end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec)) / kCallsPerRound;
}

Ring& map_probe_ring() {
  glob_t found;
  CHECK(!glob((std::string(getenv("NCCLPROBE_RING_DIR")) + "/*.ring").c_str(), 0, nullptr, &found));
  const int file = open(found.gl_pathv[0], O_RDWR);
  void* memory = mmap(nullptr, sizeof(Ring), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  CHECK(memory != MAP_FAILED);
  return *static_cast<Ring*>(memory);
}

}  // namespace

int main() {
  void* nccl = dlopen("libnccl.so.2", RTLD_LAZY | RTLD_NOLOAD);
  g_bare = reinterpret_cast<decltype(g_bare)>(dlsym(nccl, "ncclAllReduce"));
  ncclComm_t comms[16];
  for (ncclComm_t& comm : comms) CHECK(ncclCommInitRank(&comm, 8, {}, 0) == ncclSuccess);
  Ring& ring = map_probe_ring();
  const uint64_t before = ring.header.head;

  const char* names[] = {"bare", "floor", "all_reduce", "send"};
  std::vector<double> times[4];
  for (int round = 0; round < kRounds; ++round) {
    ncclComm_t comm = comms[round % 16];
    ring.header.tail = ring.header.head.load();
    const double measured[] = {
        time_per_call([&] { g_bare(nullptr, nullptr, 1, {}, {}, comm, nullptr); }),
        time_per_call([&] { floor_all_reduce(1, comm); }),
        time_per_call([&] { ncclAllReduce(nullptr, nullptr, 1, {}, {}, comm, nullptr); }),
        time_per_call([&] { ncclSend(nullptr, 1, {}, 1, comm, nullptr); })};
    for (int kind = 0; kind < 4; ++kind) times[kind].push_back(measured[kind]);
  }
  // Dropping a record is cheaper than writing it, so none may have been dropped.
  CHECK(ring.header.head - before == 2ull * kRounds * kCallsPerRound);
  for (int kind = 0; kind < 4; ++kind) {
    std::sort(times[kind].begin(), times[kind].end());
    printf("%s %.1f\n", names[kind], times[kind][kRounds / 2]);
  }
}
