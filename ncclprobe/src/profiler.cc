// The profiler plugin: one record for each operation, with the time that its kernel ran.
//
// NCCL reports an operation when it is enqueued. Later, from another thread, it reports the start
// and the stop of each channel that works on it. Some of those reports may never come.
#include "profiler.h"

#include <cstdlib>
#include <cstring>

#include "communicators.h"

namespace probe {

std::atomic<int*> g_event_mask;

namespace {

// A kernel can start a little before its operation is reported. A duration longer than that
// allows comes from timestamps that NCCL overwrote before it read them.
constexpr int64_t kReportingSlackNs = 100'000'000;

// A slot is taken over by the operation kSlots later, finished or not. A handle is a ticket and
// not a pointer, so that late reports about the earlier operation are recognised.
struct Operation {
  Word ticket;
  std::atomic<Lane*> lane;
  std::atomic<Op> op;
  std::atomic<int> channels_left;
  std::atomic<int64_t> enqueued_ns;
  Word communicator, sequence, bytes, first_start, last_stop;
  std::atomic<int> peer;
};

constexpr uint64_t kSlots = 8192;
Operation g_operations[kSlots];
Word g_last_ticket;

Operation* operation_of(void* handle) {
  const auto ticket = reinterpret_cast<uintptr_t>(handle);
  Operation& slot = g_operations[ticket % kSlots];
  return ticket && slot.ticket.load(kAcquire) == ticket ? &slot : nullptr;
}

void raise_to(Word& word, uint64_t value) {
  uint64_t seen = word.load(kRelaxed);
  while (seen < value && !word.compare_exchange_weak(seen, value, kRelaxed)) {
  }
}

void lower_to(Word& word, uint64_t value) {
  uint64_t seen = word.load(kRelaxed);
  while (seen > value && !word.compare_exchange_weak(seen, value, kRelaxed)) {
  }
}

Op op_named(const char* function) {
  constexpr struct {
    const char* name;
    Op op;
  } kNames[] = {
      {"AllReduce", Op::kAllReduce}, {"ReduceScatter", Op::kReduceScatter},
      {"AllGather", Op::kAllGather}, {"Broadcast", Op::kBroadcast},
      {"Reduce", Op::kReduce},       {"Send", Op::kSend},
      {"Recv", Op::kRecv},
  };
  for (const auto& known : kNames) {
    if (function && !strcmp(function, known.name)) return known.op;
  }
  return Op::kOther;
}

// Names hold the width in bits: ncclBfloat16, ncclFloat8e4m3. NCCL calls uint8 "Unknown".
uint64_t bytes_per_named_element(const char* datatype) {
  const char* digits = datatype ? strpbrk(datatype, "0123456789") : nullptr;
  const uint64_t bits = digits ? strtoul(digits, nullptr, 10) : 0;
  return bits < 8 ? 1 : bits / 8;
}

void* begin_operation(void* context, Op op, uint64_t bytes, int peer, int channels) {
  Ring* ring = g_ring.load(kAcquire);
  const auto* communicator = static_cast<Communicator*>(context);
  // No channel reports on a local copy or an empty transfer.
  if (!ring || !communicator || communicator->size < 2 || !bytes || !channels) return nullptr;
  Lane* lane = lane_of(*ring, *communicator, op, peer);
  const uint64_t ticket = g_last_ticket.fetch_add(1, kRelaxed) + 1;
  Operation& slot = g_operations[ticket % kSlots];
  slot.ticket.store(0);
  slot.lane.store(lane, kRelaxed);
  slot.op.store(op, kRelaxed);
  slot.peer.store(peer, kRelaxed);
  slot.channels_left.store(channels, kRelaxed);
  slot.enqueued_ns.store(now_ns(), kRelaxed);
  slot.communicator.store(communicator->id, kRelaxed);
  slot.sequence.store(lane ? lane->issued.fetch_add(1, kRelaxed) + 1 : 0, kRelaxed);
  slot.bytes.store(bytes, kRelaxed);
  slot.first_start.store(UINT64_MAX, kRelaxed);
  slot.last_stop.store(0, kRelaxed);
  slot.ticket.store(ticket, kRelease);
  return reinterpret_cast<void*>(ticket);
}

// A lane holds the highest number reached and not a count, which makes up for lost reports.
void* begin_channel(void* parent, uint64_t gpu_ns) {
  Operation* operation = operation_of(parent);
  if (!operation) return nullptr;
  lower_to(operation->first_start, gpu_ns);
  if (Lane* lane = operation->lane) raise_to(lane->entered, operation->sequence);
  return parent;
}

void finish(Ring& ring, void* handle, Operation& operation) {
  const int64_t start_ns = operation.enqueued_ns, end_ns = now_ns();
  const auto duration_ns = static_cast<int64_t>(operation.last_stop - operation.first_start);
  const Call call{
      operation.communicator, operation.sequence, operation.bytes, start_ns, end_ns, duration_ns,
      operation.peer,         operation.op,       Clock::kDevice,  0};
  Lane* lane = operation.lane;
  if (!operation_of(handle)) return;
  if (lane) raise_to(lane->finished, call.sequence);
  if (duration_ns > 0 && duration_ns <= end_ns - start_ns + kReportingSlackNs) ring.push(call);
}

template <class Description>
ncclResult_t start_event(void* context, void** handle, Description* event) {
  *handle = nullptr;
  if (event->type == kCollectiveEvent) {
    const auto& call = event->collective;
    const uint64_t bytes = call.count * bytes_per_named_element(call.datatype);
    *handle = begin_operation(context, op_named(call.function), bytes, -1, call.channels);
  } else if (event->type == kTransferEvent) {
    const auto& call = event->transfer;
    const uint64_t bytes = call.count * bytes_per_named_element(call.datatype);
    *handle = begin_operation(context, op_named(call.function), bytes, call.peer, call.channels);
  } else if (event->type == kChannelEvent) {
    *handle = begin_channel(event->parent, event->channel.gpu_ns);
  }
  return ncclSuccess;
}

ncclResult_t record_event_state(void* handle, int state, uint64_t* gpu_ns) {
  Ring* ring = g_ring.load(kAcquire);
  Operation* operation = operation_of(handle);
  if (state == kChannelStopped && gpu_ns && operation && ring) {
    raise_to(operation->last_stop, *gpu_ns);
    if (operation->channels_left.fetch_sub(1) == 1) finish(*ring, handle, *operation);
  }
  return ncclSuccess;
}

ncclResult_t nothing_to_do(void*) { return ncclSuccess; }

// NCCL does not say which handle this is, so timed operations get a communicator of their own.
ncclResult_t init_v5(void** context, uint64_t hash, int* mask, const char*, int, int size, int rank,
                     void*) {
  *context = nullptr;
  Ring* ring = active_ring();
  if (!ring) return ncclSuccess;
  if (Communicator* communicator = new_communicator(mix(hash, size), Clock::kDevice)) {
    publish(*ring, *communicator, rank, size);
    *context = communicator;
  }
  g_event_mask.store(mask, kRelease);
  return ncclSuccess;
}

ncclResult_t init_v4(void** context, int* mask, const char* name, uint64_t hash, int nodes,
                     int size, int rank, void* logger) {
  return init_v5(context, hash, mask, name, nodes, size, rank, logger);
}

}  // namespace

// NCCL 2.28 to 2.30 leave a transfer's channel count unset for a v4 plugin, so v5 is needed too.
extern "C" {
ProfilerV4 ncclProfiler_v4 = {"failslow",         init_v4,      start_event<EventV4>, nothing_to_do,
                              record_event_state, nothing_to_do};
ProfilerV5 ncclProfiler_v5 = {"failslow",         init_v5,      start_event<EventV5>, nothing_to_do,
                              record_event_state, nothing_to_do};
}

}  // namespace probe
