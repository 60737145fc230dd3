#include "ring.h"

#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "notice.h"

namespace probe {

std::atomic<Ring*> g_ring;

namespace {

std::atomic<bool> g_forward_only;
std::atomic<bool> g_watching_forks;
std::atomic<bool> g_inherited;

// The parent's ring is not the child's to write. If the parent had none, the child may make one.
void after_fork() {
  if (g_ring.exchange(nullptr)) g_inherited = true;
  g_forward_only = g_inherited.load();
}

long rank_from_environment() {
  const char* text = getenv("RANK");
  if (!text || !*text) return -1;
  char* end;
  const long rank = strtol(text, &end, 10);
  return *end || rank > INT_MAX ? -1 : rank;
}

// Sets errno on failure.
Ring* map_new_file(const char* path) {
  const int file = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (file < 0) return nullptr;
  // Reserved now, because a store to a page that /dev/shm cannot supply raises SIGBUS.
  int error;
  do error = posix_fallocate(file, 0, sizeof(Ring));
  while (error == EINTR);
  void* memory = MAP_FAILED;
  if (!error) {
    const int flags = MAP_SHARED | MAP_POPULATE;
    memory = mmap(nullptr, sizeof(Ring), PROT_READ | PROT_WRITE, flags, file, 0);
    error = errno;
  }
  close(file);
  if (memory != MAP_FAILED) return static_cast<Ring*>(memory);
  unlink(path);
  errno = error;
  return nullptr;
}

Ring* give_up(const char* directory, const char* why) {
  if (!g_forward_only.exchange(true)) {
    notice("NCCL calls are not recorded: cannot make a ring in %s: %s", directory, why);
  }
  return nullptr;
}

}  // namespace

Ring* open_ring() {
  if (g_forward_only.load(kRelaxed)) return nullptr;
  if (!g_watching_forks.exchange(true)) pthread_atfork(nullptr, nullptr, after_fork);
  const char* directory = getenv("NCCLPROBE_RING_DIR");
  if (!directory || !*directory) {
    g_forward_only = true;
    return nullptr;
  }
  const long rank = rank_from_environment();
  if (rank < 0) return give_up(directory, "RANK is not set to a number");

  // Threads that get here together each make a file, so that none waits. The first one's is kept.
  char path[PATH_MAX];
  const long thread = syscall(SYS_gettid);
  const int length =
      snprintf(path, sizeof path, "%s/rank%ld-%ld-nccl.ring", directory, rank, thread);
  if (length >= PATH_MAX) return give_up(directory, strerror(ENAMETOOLONG));
  Ring* ring = map_new_file(path);
  if (!ring) return give_up(directory, strerror(errno));
  ring->header.version = kVersion;
  ring->header.rank = rank;
  ring->header.lane_capacity = Ring::kLanes;
  ring->header.record_capacity = Ring::kRecords;
  Ring* first = nullptr;
  if (!g_ring.compare_exchange_strong(first, ring)) {
    unlink(path);
    munmap(ring, sizeof(Ring));
    return first;
  }
  ring->header.magic.store(kMagic, kRelease);
  return ring;
}

Lane* Ring::reserve_lane() {
  if (header.lanes_used.load(kRelaxed) > kLanes) return nullptr;
  const uint64_t index = header.lanes_used.fetch_add(1, kRelaxed);
  if (index == kLanes)
    notice("the table of communicators and peers is full; new ones go uncounted");
  return index < kLanes ? &lanes[index] : nullptr;
}

}  // namespace probe
