// Enough of the CUDA run time and driver for PyTorch to make "cuda" tensors in host memory.
// The test adds a function that returns 0 for each other one that PyTorch imports.
#include <cuda.h>
#include <driver_types.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static _Thread_local int current_device;

static int new_handle(void** out) {
  static atomic_size_t last;
  *out = (void*)(last += 64);
  return 0;
}

int cudaGetDeviceCount(int* count) { return *count = 2, 0; }
int cudaGetDevice(int* device) { return *device = current_device, 0; }
int cudaSetDevice(int device) { return current_device = device, 0; }
int cudaDriverGetVersion(int* version) { return *version = CUDA_VERSION, 0; }
int cudaRuntimeGetVersion(int* version) { return *version = CUDA_VERSION, 0; }
int cudaMalloc(void** out, size_t size) { return posix_memalign(out, 512, size); }
int cudaHostAlloc(void** out, size_t size) { return posix_memalign(out, 512, size); }
int cudaMemGetInfo(size_t* unused, size_t* total) { return *unused = *total = 1ul << 34, 0; }
int cudaMemcpyAsync(void* to, const void* from, size_t size) { return memmove(to, from, size), 0; }
int cudaDeviceGetStreamPriorityRange(int* low, int* high) { return *low = 0, *high = -3, 0; }
int cudaStreamCreateWithPriority(void** out) { return new_handle(out); }
int cudaEventCreateWithFlags(void** out) { return new_handle(out); }
int cudaStreamIsCapturing(void* stream, int* status) { return (void)stream, *status = 0; }
int cudaStreamGetCaptureInfo(void* stream, int* status) { return (void)stream, *status = 0; }

int cudaDeviceGetPCIBusId(char* id, int length, int device) {
  snprintf(id, length, "0000:%02x:00.0", device);
  return 0;
}

int cudaGetDeviceProperties(struct cudaDeviceProp* properties) {
  *properties = (struct cudaDeviceProp){
      .name = "Double", .major = 9, .totalGlobalMem = 1ul << 34, .multiProcessorCount = 1};
  return 0;
}

CUresult cuCtxGetCurrent(CUcontext* context) { return *context = (CUcontext)64, CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return (void)device, *flags = 0, *active = 1, CUDA_SUCCESS;
}
