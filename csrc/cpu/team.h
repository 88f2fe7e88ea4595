// Runs a list of planned calls on a team of threads, in one parallel region and without the GIL.
#pragma once

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <memory>
#include <span>
#include <vector>

#include "common/binding.h"
#include "cpu/calls.h"
#include "cpu/openmp.h"

namespace fastlm::cpu {

namespace py = pybind11;

// Scratch memory that a calling thread keeps between calls, unless it grew very large.
class Workspace {
 public:
  static constexpr int64_t alignment = 128;  // a pair of cache lines, which the CPU fetches together

  static int64_t aligned(int64_t bytes) { return (bytes + alignment - 1) / alignment * alignment; }

  char* reserve(int64_t bytes) {
    if (bytes > size_) {
      size_ = 0;
      memory_.reset(static_cast<char*>(std::aligned_alloc(alignment, bytes)));
      if (!memory_) throw std::bad_alloc();
      size_ = bytes;
    }
    return memory_.get();
  }

  void trim() {
    if (size_ > most_kept) *this = {};
  }

 private:
#if defined(__SANITIZE_ADDRESS__)
  static constexpr int64_t most_kept = 0;  // so that every call's memory ends where its plan says
#else
  static constexpr int64_t most_kept = 64 << 20;
#endif
  struct Free {
    void operator()(char* memory) const { std::free(memory); }
  };
  std::unique_ptr<char, Free> memory_;
  int64_t size_ = 0;
};

// Its barrier soon sleeps. OpenMP's spins for milliseconds, even if the awaited thread needs this very core.
class PatientTeam final : public Team {
 public:
  // Two sets of claims take turns, so that each worker can zero its next while others still use its last.
  explicit PatientTeam(int threads) : all_claims_(threads > 1 ? 2 * threads : 0) {
    claims = all_claims_.data();
  }

  void wait(int index, int threads) override {
    const uint32_t round = round_.load(std::memory_order_relaxed);
    Claims* next = all_claims_.data() + (round + 1) % 2 * threads;
    next[index] = {};
    if (arrived_.fetch_add(1, std::memory_order_acq_rel) + 1 == threads) {
      arrived_.store(0, std::memory_order_relaxed);
      claims = next;
      round_.store(round + 1);
      return round_.notify_all();
    }
    const auto start = std::chrono::steady_clock::now();
    while (round_.load(std::memory_order_acquire) == round) {
      if (std::chrono::steady_clock::now() - start > spinning) round_.wait(round, std::memory_order_acquire);
    }
  }

 private:
  static constexpr std::chrono::microseconds spinning{50};  // about what it costs to sleep and be woken
  std::vector<Claims> all_claims_;
  alignas(128) std::atomic<int> arrived_ = 0;
  alignas(128) std::atomic<uint32_t> round_ = 0;
};

// A call, whatever its kernel.
class Task {
 public:
  virtual ~Task() = default;
  virtual Plan plan(int threads) const = 0;
  virtual void run(const Worker& worker) const = 0;
  virtual void check_again() = 0;  // before a repeat, when its tensors may hold other values

  bool is_shared = false;  // by the whole team, or else run by its first thread alone
};

inline py::handle get_num_threads;  // torch's, set when the module loads

// Waking a team and waiting for it costs thousands of cycles, and more for a larger one. Tasks shorter than
// either of these stay on one thread.
inline constexpr double cycles_a_team = 16000;
inline constexpr double cycles_a_thread = 1000;

// The whole team or none: OpenMP ends and restarts its threads whenever a team's size changes. With
// `available` 0, it is torch's.
inline void run_tasks(std::span<Task* const> tasks, int available = 0) {
  int threads = 1;
  int64_t own_bytes = 0;
  int64_t shared_bytes = 0;
  for (Task* task : tasks) {
    Plan plan = task->plan(1);
    if (!available && plan.cycles >= cycles_a_team) available = get_num_threads().cast<int>();
    task->is_shared = available > 1 && plan.cycles >= std::max(cycles_a_team, available * cycles_a_thread);
    if (task->is_shared) plan = task->plan(threads = available);
    own_bytes = std::max(own_bytes, Workspace::aligned(plan.own_bytes));
    shared_bytes = std::max(shared_bytes, Workspace::aligned(plan.shared_bytes));
  }

  thread_local Workspace workspace;
  char* memory = workspace.reserve(threads * own_bytes + shared_bytes);
  char* shared = memory + threads * own_bytes;
  PatientTeam team(threads);
  auto work = [&](int index, int count) {
    for (size_t place = 0; place < tasks.size(); ++place) {
      const Task& task = *tasks[place];
      if (place > 0 && count > 1 && (task.is_shared || tasks[place - 1]->is_shared)) team.wait(index, count);
#if defined(__SANITIZE_ADDRESS__)
      if (index == 0)
        __asan_unpoison_memory_region(memory, shared + shared_bytes - memory);  // the last task's gaps
      if (count > 1) team.wait(index, count);
#endif
      if (task.is_shared || index == 0)
        task.run({index, task.is_shared ? count : 1, memory + index * own_bytes, shared, &team});
    }
  };
  const py::gil_scoped_release released;
  if (threads == 1) {
    work(0, 1);
  } else {
    const auto join = [](void* shared_work) noexcept {
      (*static_cast<decltype(work)*>(shared_work))(omp_get_thread_num(), omp_get_num_threads());
    };
    GOMP_parallel(join, &work, threads, 0);
  }
  workspace.trim();
}

}  // namespace fastlm::cpu
