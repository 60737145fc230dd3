// Several threads make calls and report kernels while one reads the ring. Run under the sanitizers.
#include <thread>
#include <vector>

#include "calls.h"
#include "profiler_api.h"
#include "ring.h"

extern "C" probe::ProfilerV5 ncclProfiler_v5;

using namespace probe;

namespace {

constexpr int kWriters = 4;
constexpr uint64_t kCalls = 30000;
// More than the plugin's slots, so that the reports race with their reuse.
constexpr uint64_t kKernels = 30000;

std::atomic<int> g_running{kWriters + 2};
std::atomic<void*> g_handles[kKernels];
int g_mask;

void make_calls(int writer) {
  ncclComm_t comm;
  ncclUniqueId id{{static_cast<char>(writer)}};
  CHECK(ncclCommInitRank(&comm, 4, id, writer) == ncclSuccess);
  // The size repeats the sequence number, so that the reader can tell a torn record.
  for (uint64_t number = 1; number <= kCalls / 2; ++number) {
    CHECK(ncclAllReduce(nullptr, nullptr, number, {}, {}, comm, nullptr) == ncclSuccess);
    CHECK(ncclSend(nullptr, number, {}, writer ^ 1, comm, nullptr) == ncclSuccess);
  }
  CHECK(ncclCommAbort(comm) == ncclSuccess);
  --g_running;
}

void enqueue_kernels() {
  void* context;
  ncclProfiler_v5.init(&context, 7, &g_mask, "", 1, 2, 0, nullptr);
  for (uint64_t number = 1; number <= kKernels; ++number) {
    EventV5 event{kCollectiveEvent, nullptr, 0, {}};
    event.collective = {0, "AllReduce", nullptr, nullptr, number, 0, "ncclInt8", 1};
    void* handle;
    ncclProfiler_v5.start_event(context, &handle, &event);
    CHECK(handle);
    g_handles[number - 1] = handle;
  }
  --g_running;
}

void report_kernels() {
  for (auto& parent : g_handles) {
    while (!parent) std::this_thread::yield();
    EventV5 event{kChannelEvent, parent, 0, {}};
    event.channel = {0, 1000};
    void* handle;
    uint64_t stop_ns = 1500;
    ncclProfiler_v5.start_event(nullptr, &handle, &event);
    ncclProfiler_v5.record_event_state(handle, kChannelStopped, &stop_ns);
  }
  --g_running;
}

}  // namespace

int main() {
  std::vector<std::thread> threads;
  for (int writer = 0; writer < kWriters; ++writer) threads.emplace_back(make_calls, writer);
  threads.emplace_back(enqueue_kernels);
  threads.emplace_back(report_kernels);

  Ring* ring;
  while (!(ring = g_ring.load())) std::this_thread::yield();
  // Let it fill once, so that dropping is exercised too.
  while (!ring->header.dropped) std::this_thread::yield();
  uint64_t tail = 0, from_device = 0;
  while (g_running || tail < ring->header.head) {
    const Record& record = ring->records[tail % Ring::kRecords];
    if (record.commit.load(kAcquire) != tail + 1) {
      std::this_thread::yield();
      continue;
    }
    const Call call = record.call;
    ring->header.tail.store(++tail, kRelease);
    ring->header.device_timing = tail / 1000 % 2;
    CHECK(call.bytes == call.sequence && call.communicator && call.end_ns >= call.start_ns);
    CHECK(call.clock != Clock::kDevice || call.duration_ns == 500);
    from_device += call.clock == Clock::kDevice;
  }
  for (std::thread& thread : threads) thread.join();

  const uint64_t host_calls = kWriters * (kCalls + 2), total = tail + ring->header.dropped;
  CHECK(total >= host_calls + from_device && total <= host_calls + kKernels);
  uint64_t counted = 0;
  for (uint64_t lane = 0; lane < ring->header.lanes_used; ++lane) {
    counted += ring->lanes[lane].issued;
  }
  CHECK(counted == kWriters * kCalls + kKernels);
  printf("read %lu, dropped %lu\n", tail, total - tail);
}
