// Where the processes meet: a table in a shared file.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

#include "../calls.h"
#include "double.h"

namespace {

constexpr int kMaxMembers = 8;
constexpr uint64_t kCells = 1 << 18;

struct Cell {
  std::atomic<uint64_t> key;
  std::atomic<int> arrived;
  int64_t values[kMaxMembers];
};

Cell* map_world() {
  const char* path = getenv("NCCL_DOUBLE_WORLD");
  CHECK(path);
  const int file = open(path, O_RDWR | O_CREAT, 0600);
  CHECK(file >= 0 && !ftruncate(file, kCells * sizeof(Cell)));
  void* memory = mmap(nullptr, kCells * sizeof(Cell), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  CHECK(memory != MAP_FAILED);
  close(file);
  return static_cast<Cell*>(memory);
}

Cell& cell_of(uint64_t key) {
  static Cell* cells = map_world();
  for (uint64_t tried = 0;; ++tried) {
    CHECK(tried < kCells);
    Cell& cell = cells[(key + tried) % kCells];
    uint64_t found = 0;
    if (cell.key.compare_exchange_strong(found, key) || found == key) return cell;
  }
}

}  // namespace

uint64_t combine(uint64_t seed, uint64_t value) {
  const uint64_t bits = (seed * 31 + value + 7) * 0xff51afd7ed558ccd;
  return bits ^ bits >> 29;
}

void arrive(uint64_t meeting, int place, int64_t value) {
  CHECK(place < kMaxMembers);
  Cell& cell = cell_of(meeting);
  cell.values[place] = value;
  ++cell.arrived;
}

std::vector<int64_t> meet(uint64_t meeting, int size) {
  Cell& cell = cell_of(meeting);
  while (cell.arrived < size) usleep(300);
  return {cell.values, cell.values + size};
}
