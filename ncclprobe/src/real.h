// Reaching the NCCL functions that the probe's own hide.
#pragma once

#include <atomic>

#include "nccl_api.h"

#pragma GCC visibility push(hidden)
namespace probe {

// Null if no library that is already loaded has it. Nothing is ever loaded: it could be a second
// version of NCCL.
void* find_real(const char* name);

template <class Function>
class Real;

template <class... Arguments>
class Real<ncclResult_t(Arguments...)> {
 public:
  constexpr explicit Real(const char* name) : name_(name) {}

  ncclResult_t operator()(Arguments... arguments) {
    void* address = address_.load(std::memory_order_acquire);
    if (__builtin_expect(!address, 0)) {
      address = find_real(name_);
      if (!address) return ncclSystemError;
      address_.store(address, std::memory_order_release);
    }
    return reinterpret_cast<ncclResult_t (*)(Arguments...)>(address)(arguments...);
  }

 private:
  const char* name_;
  std::atomic<void*> address_{nullptr};
};

// Inside a wrapper: declares `real`, NCCL's function of that name.
#define DECLARE_REAL(name) static probe::Real<decltype(name)> real(#name)

struct ThreadState {
  // NCCL calls its own public functions, which leads back into the probe.
  bool inside;
  int group_depth;
};

// The initial-exec model saves a function call on each use.
inline thread_local ThreadState t_thread __attribute__((tls_model("initial-exec")));

// Runs a call into NCCL with the probe's wrappers only forwarding.
template <class Forward>
inline ncclResult_t unobserved(Forward forward) {
  t_thread.inside = true;
  const ncclResult_t result = forward();
  t_thread.inside = false;
  return result;
}

}  // namespace probe
#pragma GCC visibility pop
