// The simulated GPU, and the controls that tests have over it. Its clock advances only with the
// work, so device times do not depend on the machine's load; it also sleeps for that long.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "double.h"
#include "nccl_api.h"

namespace {

constexpr double kLatencyNs = 20'000;
constexpr double kNsPerByte = 0.1;

// The simulated clocks. Work cannot start on the GPU before the host has issued it.
int64_t g_now_ns;  // Only the stream's thread uses it, unless the stream is empty.
std::atomic<int64_t> g_host_ns;

class Stream {
 public:
  Stream() {
    std::thread([this] { run(); }).detach();
  }

  void add(std::function<void()> work) {
    std::lock_guard lock(mutex_);
    queue_.push_back([work = std::move(work), issued_ns = g_host_ns.load()] {
      g_now_ns = std::max(g_now_ns, issued_ns);
      work();
    });
    changed_.notify_all();
  }

  void wait() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return queue_.empty(); });
    g_host_ns = std::max(g_host_ns.load(), g_now_ns);
  }

 private:
  void run() {
    std::unique_lock lock(mutex_);
    for (;;) {
      changed_.wait(lock, [&] { return !queue_.empty(); });
      const std::function<void()> work = queue_.front();
      lock.unlock();
      work();
      lock.lock();
      queue_.pop_front();
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
};

Stream& stream() {
  static Stream& only = *new Stream;  // Its thread may outlive main.
  return only;
}

// Only the stream's thread uses these.
int g_slow_ends[2];
double g_slow_factor = 1;
bool g_lose_reports;

int64_t transfer_ns(const Task& task) {
  const auto has = [&](int rank) {
    return std::count(task.members.begin(), task.members.end(), rank);
  };
  const double factor = has(g_slow_ends[0]) && has(g_slow_ends[1]) ? g_slow_factor : 1;
  const auto type = static_cast<ncclDataType_t>(task.datatype);
  return kLatencyNs + task.count * probe::bytes_per_element(type) * kNsPerByte * factor;
}

// The tasks of a group share a kernel: they start together.
void run_kernel(const std::vector<Task>& tasks) {
  std::vector<std::vector<void*>> channels;
  for (const Task& task : tasks) {
    channels.push_back(profiler_start_channels(task, g_now_ns));
    arrive(task.meeting, task.place, g_now_ns);
  }
  for (size_t index = 0; index < tasks.size(); ++index) {
    const Task& task = tasks[index];
    const std::vector<int64_t> arrivals = meet(task.meeting, task.members.size());
    const int64_t end_ns = *std::max_element(arrivals.begin(), arrivals.end()) + transfer_ns(task);
    usleep(transfer_ns(task) / 1000);
    if (!g_lose_reports) profiler_stop_channels(channels[index], end_ns);
    g_now_ns = std::max(g_now_ns, end_ns);
  }
}

}  // namespace

void launch(std::vector<Task> tasks) {
  for (Task& task : tasks) profiler_enqueue(task);
  stream().add([tasks] { run_kernel(tasks); });
}

extern "C" {

void doubleCompute(int microseconds) {
  stream().add([=] {
    usleep(microseconds);
    g_now_ns += microseconds * int64_t{1000};
  });
}

void doubleHostWork(int microseconds) {
  usleep(microseconds);
  g_host_ns += microseconds * int64_t{1000};
}

// As a CUDA event does, writes the GPU's time once the stream has got this far.
void doubleRecord(int64_t* time_ns) {
  stream().add([=] { __atomic_store_n(time_ns, g_now_ns, __ATOMIC_RELEASE); });
}

void doubleGetStuck() {
  stream().add([] {
    for (;;) pause();
  });
}

// Slows every operation that both global ranks take part in. Each process must be told.
void doubleSlowLink(int one, int other, int factor) {
  stream().add([=] {
    g_slow_ends[0] = one;
    g_slow_ends[1] = other;
    g_slow_factor = factor;
  });
}

void doubleLoseReports(int lose) {
  stream().add([=] { g_lose_reports = lose; });
}

void doubleSynchronize() { stream().wait(); }
}
