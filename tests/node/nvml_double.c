/* Two GPUs, the second of them hot and throttled, on a driver too old for "event reasons".
   DOUBLE_GPUS changes their number, DOUBLE_LOST_GPU takes one off the bus, and DOUBLE_INIT_ERROR
   is what starting NVML returns. DOUBLE_CAPABILITY is their architecture. Reading a clock waits for
   as long as a file `locked` exists, and makes a file `waiting`. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_FOUND = 6, GPU_IS_LOST = 15 };

static unsigned setting(const char *name, unsigned otherwise) {
  return getenv(name) ? (unsigned)atoi(getenv(name)) : otherwise;
}

int nvmlInitWithFlags(unsigned flags) {
  return flags ? INVALID_ARGUMENT : setting("DOUBLE_INIT_ERROR", SUCCESS);
}

int nvmlDeviceGetCount_v2(unsigned *count) {
  *count = setting("DOUBLE_GPUS", 2);
  return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *device) {
  *device = index + 1;
  if (index == setting("DOUBLE_LOST_GPU", -1)) return GPU_IS_LOST;
  return index < setting("DOUBLE_GPUS", 2) ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, uintptr_t *device) {
  *device = 2;
  return strcmp(uuid, "GPU-hot") ? NOT_FOUND : SUCCESS;
}

int nvmlDeviceGetUUID(uintptr_t device, char *uuid, unsigned length) {
  snprintf(uuid, length, device == 2 ? "GPU-hot" : "GPU-cool%u", (unsigned)device - 1);
  return SUCCESS;
}

int nvmlDeviceGetIndex(uintptr_t device, unsigned *index) {
  *index = device - 1;
  return SUCCESS;
}

struct pci_info {
  char legacy_bus_id[16];
  unsigned domain, bus, device, device_id, subsystem_id;
  char bus_id[32];
};

int nvmlDeviceGetPciInfo_v3(uintptr_t device, struct pci_info *info) {
  snprintf(info->bus_id, sizeof info->bus_id, "00000000:%02X:00.0", (unsigned)device * 0x1d);
  return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(uintptr_t device, int *major, int *minor) {
  *major = setting("DOUBLE_CAPABILITY", 9);
  *minor = 0;
  return device ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetClockInfo(uintptr_t device, int type, unsigned *megahertz) {
  if (!access("locked", F_OK)) fclose(fopen("waiting", "w"));
  while (!access("locked", F_OK)) usleep(1000);
  *megahertz = device == 2 ? 600 : 1980;
  return type == 1 ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetTemperature(uintptr_t device, int sensor, unsigned *celsius) {
  *celsius = device == 2 ? 91 : 55;
  return sensor == 0 ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(uintptr_t device, unsigned long long *reasons) {
  *reasons = device == 2 ? 0x40 : 0;
  return SUCCESS;
}
