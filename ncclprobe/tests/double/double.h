// A stand-in for NCCL and its GPU. Calls return at once; a thread then runs them in order on a
// simulated timeline, where an operation ends one transfer time after its last member arrives.
//
//   NCCL_DOUBLE_WORLD     a file that the job's processes share
//   NCCL_DOUBLE_PROFILER  4 to load the plugin as NCCL 2.27 does; otherwise v5
#pragma once

#include <cstdint>
#include <vector>

#pragma GCC visibility push(hidden)

struct Comm {
  uint64_t hash;
  int rank;
  std::vector<int> members;  // Global ranks.
  bool blocking;
  void* profiler_context = nullptr;
  uint64_t children = 0;
  uint64_t collectives = 0;
  std::vector<uint64_t> sent, received;
};

struct Task {
  const char* function;
  uint64_t meeting;  // The same for all members of this one operation.
  std::vector<int> members;
  int place;
  int peer;
  uint64_t count;
  int datatype;
  void* profiler_context;
  void* event = nullptr;
};

// world.cc
uint64_t combine(uint64_t seed, uint64_t value);
void arrive(uint64_t meeting, int place, int64_t value);
// Waits for all members, and returns what each brought.
std::vector<int64_t> meet(uint64_t meeting, int size);

// gpu.cc
void launch(std::vector<Task> tasks);

// plugin_host.cc
void profiler_init(Comm& comm);
void profiler_enqueue(Task& task);
std::vector<void*> profiler_start_channels(const Task& task, int64_t gpu_ns);
void profiler_stop_channels(const std::vector<void*>& channels, int64_t gpu_ns);

#pragma GCC visibility pop
