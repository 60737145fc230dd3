// An NCCL that does nothing, to measure and stress the probe alone.
#include <atomic>

#include "nccl_api.h"

extern "C" {

ncclResult_t ncclCommInitRank(ncclComm_t* out, int, ncclUniqueId, int) {
  static std::atomic<uintptr_t> last;
  *out = reinterpret_cast<ncclComm_t>(last += 4096);
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void*, void*, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t,
                           cudaStream_t) {
  return ncclSuccess;
}

ncclResult_t ncclSend(const void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) {
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t) { return ncclSuccess; }
}
