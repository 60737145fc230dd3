// The types in NCCL's public functions, so that the probe builds without NCCL or CUDA.
// The tests compile the same sources against the real header instead.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef NCCLPROBE_REAL_HEADER
#include <nccl.h>
#else
enum ncclResult_t : int { ncclSuccess = 0, ncclSystemError = 2, ncclInProgress = 7 };
enum ncclDataType_t : int {};
enum ncclRedOp_t : int {};
using ncclComm_t = struct ncclComm*;
using cudaStream_t = struct CUstream_st*;
struct ncclUniqueId {
  char internal[128];
};
struct ncclConfig_t;
struct ncclCollConfig_t;
struct ncclSimInfo_t;
#endif

static_assert(ncclSuccess == 0 && ncclSystemError == 2 && ncclInProgress == 7);
static_assert(sizeof(ncclUniqueId) == 128 && alignof(ncclUniqueId) == 1);
static_assert(sizeof(ncclResult_t) == 4 && sizeof(ncclDataType_t) == 4 && sizeof(ncclRedOp_t) == 4);

#pragma GCC visibility push(hidden)
namespace probe {

// A type from a later NCCL counts as one byte.
constexpr uint64_t bytes_per_element(ncclDataType_t type) {
  constexpr uint8_t kBytes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  return static_cast<unsigned>(type) < sizeof kBytes ? kBytes[type] : 1;
}

// A non-blocking communicator answers ncclInProgress to a call that it has accepted.
constexpr bool accepted(ncclResult_t result) {
  return result == ncclSuccess || result == ncclInProgress;
}

}  // namespace probe
#pragma GCC visibility pop
