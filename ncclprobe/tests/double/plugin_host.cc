// Drives a profiler plugin in NCCL's order. Events are written at their offsets in NCCL's headers,
// and not through the probe's structs, so that a mistake in those shows.
#include <dlfcn.h>
#include <unistd.h>

#include <cstring>

#include "../calls.h"
#include "double.h"

namespace {

constexpr int kChannels = 2;
constexpr int kColl = 2, kP2p = 4, kKernelCh = 64, kKernelChStop = 22;
constexpr const char* kTypeNames[] = {"ncclInt8",     "Unknown",        "ncclInt32",
                                      "ncclUint32",   "ncclInt64",      "ncclUint64",
                                      "ncclFloat16",  "ncclFloat32",    "ncclFloat64",
                                      "ncclBfloat16", "ncclFloat8e4m3", "ncclFloat8e5m2"};

struct Plugin {
  const char* name;
  void* init;
  int (*start_event)(void*, void**, void*);
  int (*stop_event)(void*);
  int (*record_event_state)(void*, int, void*);
  int (*finalize)(void*);
};

Plugin* g_plugin;
bool g_v4;
int g_mask;

class Event {
 public:
  Event(int type, void* parent) {
    memset(bytes_, 0xa5, sizeof bytes_);  // NCCL leaves padding unset too.
    g_v4 ? set<uint8_t>(0, type) : set<uint64_t>(0, type);
    set(8, parent);
  }

  template <class Value>
  void set(int offset, Value value) {
    memcpy(bytes_ + offset, &value, sizeof value);
  }

  void* start(void* context) {
    void* handle = nullptr;
    CHECK(!g_plugin->start_event(context, &handle, bytes_));
    return handle;
  }

 private:
  alignas(8) char bytes_[112];
};

// GPUs' timers have nothing to do with each other, or with the host's.
uint64_t timer(int64_t gpu_ns) { return gpu_ns + getpid() * uint64_t{1'000'000'007}; }

}  // namespace

void profiler_init(Comm& comm) {
  const char* path = getenv("NCCL_PROFILER_PLUGIN");
  if (!path) return;
  if (!g_plugin) {
    const char* version = getenv("NCCL_DOUBLE_PROFILER");
    g_v4 = version && !strcmp(version, "4");
    void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    CHECK(library);
    g_plugin = static_cast<Plugin*>(dlsym(library, g_v4 ? "ncclProfiler_v4" : "ncclProfiler_v5"));
    CHECK(g_plugin);
  }
  using V4 = int (*)(void**, int*, const char*, uint64_t, int, int, int, void*);
  using V5 = int (*)(void**, uint64_t, int*, const char*, int, int, int, void*);
  void** context = &comm.profiler_context;
  const int size = comm.members.size();
  const auto v4 = reinterpret_cast<V4>(g_plugin->init);
  const auto v5 = reinterpret_cast<V5>(g_plugin->init);
  CHECK(!(g_v4 ? v4(context, &g_mask, nullptr, comm.hash, 1, size, comm.rank, nullptr)
               : v5(context, comm.hash, &g_mask, nullptr, 1, size, comm.rank, nullptr)));
}

void profiler_enqueue(Task& task) {
  const int type = task.peer < 0 ? kColl : kP2p;
  if (!(g_mask & type)) return;
  Event event(type, nullptr);
  if (type == kColl) {
    event.set(32, task.function);
    event.set(56, task.count);
    event.set(72, kTypeNames[task.datatype]);
    event.set<uint8_t>(80, kChannels);
  } else {
    event.set(24, task.function);
    event.set(40, kTypeNames[task.datatype]);
    event.set(48, task.count);
    event.set(56, task.peer);
    event.set<uint8_t>(60, kChannels);
  }
  void* handle = event.start(task.profiler_context);
  if (handle) CHECK(!g_plugin->stop_event(handle));
  if (g_mask & kKernelCh) task.event = handle;
}

// The first channel starts first and the last stops last; only together do they span the kernel.
std::vector<void*> profiler_start_channels(const Task& task, int64_t gpu_ns) {
  std::vector<void*> channels;
  for (int channel = 0; task.event && channel < kChannels; ++channel) {
    Event event(kKernelCh, task.event);
    event.set<uint8_t>(24, channel);
    event.set(32, timer(gpu_ns + channel * 5000));
    if (void* handle = event.start(task.profiler_context)) channels.push_back(handle);
  }
  return channels;
}

void profiler_stop_channels(const std::vector<void*>& channels, int64_t gpu_ns) {
  for (size_t channel = 0; channel < channels.size(); ++channel) {
    uint64_t stop = timer(gpu_ns - (kChannels - 1 - channel) * 5000);
    CHECK(!g_plugin->record_event_state(channels[channel], kKernelChStop, &stop));
    CHECK(!g_plugin->stop_event(channels[channel]));
  }
}
