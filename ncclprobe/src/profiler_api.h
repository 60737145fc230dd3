// The part of NCCL's profiler interface that the probe uses: v4 (NCCL 2.27) and v5 (2.28 on).
// NCCL's packages do not ship its headers.
#pragma once

#include "nccl_api.h"

namespace probe {

constexpr int kCollectiveEvent = 2;
constexpr int kTransferEvent = 4;
constexpr int kChannelEvent = 64;
constexpr int kTimedEvents = kCollectiveEvent | kTransferEvent | kChannelEvent;
constexpr int kChannelStopped = 22;

// The leading fields of an event's description. Only the width of `type` differs by version.
template <class Type>
struct Event {
  Type type;
  void* parent;
  int rank;
  union {
    struct {
      uint64_t sequence;
      const char* function;
      const void* send_buffer;
      void* receive_buffer;
      size_t count;
      int root;
      const char* datatype;
      uint8_t channels;
    } collective;
    struct {
      const char* function;
      void* buffer;
      const char* datatype;
      size_t count;
      int peer;
      uint8_t channels;
    } transfer;
    struct {
      uint8_t id;
      uint64_t gpu_ns;
    } channel;
  };
};

using EventV4 = Event<uint8_t>;
using EventV5 = Event<uint64_t>;
static_assert(offsetof(EventV4, parent) == 8 && offsetof(EventV4, collective.channels) == 80);
static_assert(offsetof(EventV5, transfer.channels) == 60 &&
              offsetof(EventV5, channel.gpu_ns) == 32);

template <class Init, class Description>
struct Profiler {
  const char* name;
  Init* init;
  ncclResult_t (*start_event)(void* context, void** handle, Description* event);
  ncclResult_t (*stop_event)(void* handle);
  // For kChannelStopped, `state_arguments` points to the GPU's time.
  ncclResult_t (*record_event_state)(void* handle, int state, uint64_t* state_arguments);
  ncclResult_t (*finalize)(void* context);
};

using ProfilerV4 = Profiler<ncclResult_t(void** context, int* mask, const char* name, uint64_t hash,
                                         int nodes, int size, int rank, void* logger),
                            EventV4>;
using ProfilerV5 = Profiler<ncclResult_t(void** context, uint64_t hash, int* mask, const char* name,
                                         int nodes, int size, int rank, void* logger),
                            EventV5>;

}  // namespace probe
