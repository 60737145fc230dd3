// Wrappers for collectives, send and receive, and groups.
#include "profiler.h"
#include "record.h"

using namespace probe;

namespace {

template <Op op, class Forward>
ncclResult_t transfer(ncclComm_t comm, size_t count, ncclDataType_t type, int peer,
                      Forward forward) {
  Ring* ring = ring_for_call();
  if (!ring) return forward();
  if (!t_thread.group_depth) follow_timing_switch(*ring);
  const Communicator* communicator = communicator_of(*ring, comm);
  Lane* lane = communicator ? lane_of(*ring, *communicator, op, peer) : nullptr;
  // Counted first, so that a call that never returns shows as entered. NCCL allows only one thread
  // at a time on a communicator, which saves a locked instruction.
  const uint64_t sequence = lane ? lane->issued.load(kRelaxed) + 1 : 0;
  if (lane) lane->issued.store(sequence, kRelaxed);

  const int64_t start_ns = now_ns();
  const ncclResult_t result = unobserved(forward);
  const int64_t end_ns = now_ns();

  const auto error = static_cast<uint16_t>(accepted(result) ? 0 : result);
  if (lane && !error) lane->finished.store(sequence, kRelaxed);
  if (lane && error) lane->issued.store(sequence - 1, kRelaxed);
  uint64_t bytes = count * bytes_per_element(type);
  if (op == Op::kAllToAll && communicator) bytes *= communicator->size;
  ring->push({communicator ? communicator->id : 0, sequence, bytes, start_ns, end_ns,
              end_ns - start_ns, peer, op, Clock::kEnqueue, error});
  return result;
}

template <Op op, class Forward>
ncclResult_t collective(ncclComm_t comm, size_t count, ncclDataType_t type, Forward forward) {
  return transfer<op>(comm, count, type, -1, forward);
}

// NCCL launches a group's work when its outermost level ends, so that is what is recorded.
template <class Forward>
ncclResult_t end_group(Forward forward) {
  Ring* ring = ring_for_call();
  if (!ring) return forward();
  if (t_thread.group_depth > 0 && --t_thread.group_depth > 0) return unobserved(forward);
  const int64_t start_ns = now_ns();
  const ncclResult_t result = unobserved(forward);
  record_event(*ring, Op::kGroup, nullptr, start_ns, result);
  return result;
}

}  // namespace

extern "C" {

ncclResult_t ncclGroupStart() {
  DECLARE_REAL(ncclGroupStart);
  Ring* ring = ring_for_call();
  if (!ring) return real();
  if (!t_thread.group_depth) follow_timing_switch(*ring);
  const ncclResult_t result = unobserved([] { return real(); });
  if (accepted(result)) ++t_thread.group_depth;
  return result;
}

ncclResult_t ncclGroupEnd() {
  DECLARE_REAL(ncclGroupEnd);
  return end_group([] { return real(); });
}

ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* info) {
  DECLARE_REAL(ncclGroupSimulateEnd);
  return end_group([&] { return real(info); });
}

ncclResult_t ncclSend(const void* send, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  DECLARE_REAL(ncclSend);
  const auto forward = [&] { return real(send, count, type, peer, comm, stream); };
  return transfer<Op::kSend>(comm, count, type, peer, forward);
}

ncclResult_t ncclRecv(void* recv, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  DECLARE_REAL(ncclRecv);
  const auto forward = [&] { return real(recv, count, type, peer, comm, stream); };
  return transfer<Op::kRecv>(comm, count, type, peer, forward);
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  DECLARE_REAL(ncclBcast);
  const auto forward = [&] { return real(buffer, count, type, root, comm, stream); };
  return collective<Op::kBroadcast>(comm, count, type, forward);
}

ncclResult_t ncclAllReduce(const void* send, void* recv, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  DECLARE_REAL(ncclAllReduce);
  const auto forward = [&] { return real(send, recv, count, type, op, comm, stream); };
  return collective<Op::kAllReduce>(comm, count, type, forward);
}

ncclResult_t ncclAllReduceConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                                 ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t* config) {
  DECLARE_REAL(ncclAllReduceConfig);
  const auto forward = [&] { return real(send, recv, count, type, op, comm, stream, config); };
  return collective<Op::kAllReduce>(comm, count, type, forward);
}

ncclResult_t ncclReduceScatter(const void* send, void* recv, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  DECLARE_REAL(ncclReduceScatter);
  const auto forward = [&] { return real(send, recv, count, type, op, comm, stream); };
  return collective<Op::kReduceScatter>(comm, count, type, forward);
}

ncclResult_t ncclReduceScatterConfig(const void* send, void* recv, size_t count,
                                     ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                     cudaStream_t stream, const ncclCollConfig_t* config) {
  DECLARE_REAL(ncclReduceScatterConfig);
  const auto forward = [&] { return real(send, recv, count, type, op, comm, stream, config); };
  return collective<Op::kReduceScatter>(comm, count, type, forward);
}

ncclResult_t ncclAllGather(const void* send, void* recv, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  DECLARE_REAL(ncclAllGather);
  const auto forward = [&] { return real(send, recv, count, type, comm, stream); };
  return collective<Op::kAllGather>(comm, count, type, forward);
}

ncclResult_t ncclAllGatherConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                                 ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t* config) {
  DECLARE_REAL(ncclAllGatherConfig);
  const auto forward = [&] { return real(send, recv, count, type, comm, stream, config); };
  return collective<Op::kAllGather>(comm, count, type, forward);
}

ncclResult_t ncclBroadcast(const void* send, void* recv, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  DECLARE_REAL(ncclBroadcast);
  const auto forward = [&] { return real(send, recv, count, type, root, comm, stream); };
  return collective<Op::kBroadcast>(comm, count, type, forward);
}

ncclResult_t ncclBroadcastConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                                 int root, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t* config) {
  DECLARE_REAL(ncclBroadcastConfig);
  const auto forward = [&] { return real(send, recv, count, type, root, comm, stream, config); };
  return collective<Op::kBroadcast>(comm, count, type, forward);
}

ncclResult_t ncclReduce(const void* send, void* recv, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  DECLARE_REAL(ncclReduce);
  const auto forward = [&] { return real(send, recv, count, type, op, root, comm, stream); };
  return collective<Op::kReduce>(comm, count, type, forward);
}

ncclResult_t ncclReduceConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                              ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t* config) {
  DECLARE_REAL(ncclReduceConfig);
  const auto forward = [&] {
    return real(send, recv, count, type, op, root, comm, stream, config);
  };
  return collective<Op::kReduce>(comm, count, type, forward);
}

ncclResult_t ncclAlltoAll(const void* send, void* recv, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  DECLARE_REAL(ncclAlltoAll);
  const auto forward = [&] { return real(send, recv, count, type, comm, stream); };
  return collective<Op::kAllToAll>(comm, count, type, forward);
}

ncclResult_t ncclAlltoAllConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                                ncclComm_t comm, cudaStream_t stream,
                                const ncclCollConfig_t* config) {
  DECLARE_REAL(ncclAlltoAllConfig);
  const auto forward = [&] { return real(send, recv, count, type, comm, stream, config); };
  return collective<Op::kAllToAll>(comm, count, type, forward);
}

ncclResult_t ncclGather(const void* send, void* recv, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  DECLARE_REAL(ncclGather);
  const auto forward = [&] { return real(send, recv, count, type, root, comm, stream); };
  return collective<Op::kGather>(comm, count, type, forward);
}

ncclResult_t ncclGatherConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                              int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t* config) {
  DECLARE_REAL(ncclGatherConfig);
  const auto forward = [&] { return real(send, recv, count, type, root, comm, stream, config); };
  return collective<Op::kGather>(comm, count, type, forward);
}

ncclResult_t ncclScatter(const void* send, void* recv, size_t count, ncclDataType_t type, int root,
                         ncclComm_t comm, cudaStream_t stream) {
  DECLARE_REAL(ncclScatter);
  const auto forward = [&] { return real(send, recv, count, type, root, comm, stream); };
  return collective<Op::kScatter>(comm, count, type, forward);
}

ncclResult_t ncclScatterConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                               int root, ncclComm_t comm, cudaStream_t stream,
                               const ncclCollConfig_t* config) {
  DECLARE_REAL(ncclScatterConfig);
  const auto forward = [&] { return real(send, recv, count, type, root, comm, stream, config); };
  return collective<Op::kScatter>(comm, count, type, forward);
}

}  // extern "C"
