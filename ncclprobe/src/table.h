#pragma once

#include <atomic>
#include <cstdint>

#pragma GCC visibility push(hidden)
namespace probe {

// A lock-free map from non-zero keys to pointers, for static storage. Keys are never removed: a
// null value means absent. The owner adds fewer than 2^kBits keys, so a search always ends.
template <class Value, int kBits>
class Table {
 public:
  static constexpr uint64_t kSlots = uint64_t{1} << kBits;

  Value* get(uint64_t key) const {
    for (uint64_t at = home(key);; at = (at + 1) % kSlots) {
      const uint64_t found = slots_[at].key.load(std::memory_order_relaxed);
      if (found == key) return slots_[at].value.load(std::memory_order_acquire);
      if (!found) return nullptr;
    }
  }

  // The key's value, for the caller to set. Adds the key if it is new.
  std::atomic<Value*>& claim(uint64_t key) {
    for (uint64_t at = home(key);; at = (at + 1) % kSlots) {
      uint64_t found = 0;
      if (slots_[at].key.compare_exchange_strong(found, key) || found == key) {
        return slots_[at].value;
      }
    }
  }

 private:
  static uint64_t home(uint64_t key) { return key * 0x9e3779b97f4a7c15 >> (64 - kBits); }

  struct Slot {
    std::atomic<uint64_t> key;
    std::atomic<Value*> value;
  };
  Slot slots_[kSlots];
};

}  // namespace probe
#pragma GCC visibility pop
