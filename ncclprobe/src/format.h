// The layout of a ring file: a header, a table of lanes, then the records.
// supervisor/failslow/probe/format.py describes the same bytes for the reader.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#pragma GCC visibility push(hidden)
namespace probe {

using Word = std::atomic<uint64_t>;
static_assert(Word::is_always_lock_free, "another process reads these words");

constexpr uint64_t kMagic = 0x474e49524c43434e;  // "NCCLRING"
constexpr uint64_t kVersion = 1;

enum class Op : uint8_t {
  kAllReduce = 1,
  kReduceScatter,
  kAllGather,
  kBroadcast,
  kReduce,
  kAllToAll,
  kGather,
  kScatter,
  kSend = 10,
  kRecv,
  kOther,
  kGroup = 32,
  kCreate,
  kFinalize,
  kDestroy,
  kAbort,
  kRevoke,
  kSuspend,
  kResume,
};

enum class Clock : uint8_t { kEnqueue = 0, kDevice = 2 };
enum class LaneKind : uint32_t { kCollective = 0, kSend, kRecv, kMember };

struct alignas(256) Header {
  Word magic;
  uint64_t version;
  uint64_t rank;
  uint64_t lane_capacity;
  uint64_t record_capacity;
  alignas(64) Word head;
  Word dropped;
  Word lanes_used;
  // The reader writes these two.
  alignas(64) Word tail;
  Word device_timing;
};

// Counts the calls of one kind on one communicator. Unlike records, counts are never dropped.
struct Lane {
  Word ready;
  uint64_t communicator;
  int32_t rank;
  int32_t group_rank;
  int32_t size;
  int32_t peer;
  LaneKind kind;
  uint32_t clock;
  Word issued;
  Word entered;
  Word finished;
};

struct Call {
  uint64_t communicator;
  uint64_t sequence;
  uint64_t bytes;
  int64_t start_ns;
  int64_t end_ns;
  int64_t duration_ns;
  int32_t peer;
  Op op;
  Clock clock;
  uint16_t error;
};

struct Record {
  Word commit;  // The record's number in the ring, from 1. Stored last.
  Call call;
};

static_assert(sizeof(Header) == 256 && sizeof(Lane) == 64 && sizeof(Record) == 64);
static_assert(offsetof(Header, head) == 8 * 8 && offsetof(Header, tail) == 16 * 8);

}  // namespace probe
#pragma GCC visibility pop
