/* Two GPUs, the second of them hot and throttled, on a driver too old for "event reasons". */
#include <stdint.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_FOUND = 6 };

int nvmlInitWithFlags(unsigned flags) { return flags ? INVALID_ARGUMENT : SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
  *count = 2;
  return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *device) {
  *device = index + 1;
  return index < 2 ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, uintptr_t *device) {
  *device = 2;
  return strcmp(uuid, "GPU-hot") ? NOT_FOUND : SUCCESS;
}

int nvmlDeviceGetClockInfo(uintptr_t device, int type, unsigned *megahertz) {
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
