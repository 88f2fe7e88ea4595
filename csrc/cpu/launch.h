// Runs one kernel from Python: picks the number of threads, finds scratch memory and releases the GIL.
#pragma once

#include <omp.h>
#include <sys/mman.h>

#include <cstdlib>
#include <memory>

#include "common/binding.h"
#include "cpu/calls.h"

namespace fastlm::cpu {

namespace py = pybind11;

// Waking a team and waiting for it costs thousands of cycles, and more for a larger one. Calls shorter than
// either of these stay on the calling thread.
inline constexpr double cycles_a_team = 16000;
inline constexpr double cycles_a_thread = 1000;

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

// A large fresh output is bound by page faults, and huge pages make those 512 times fewer.
inline void advise_huge_pages([[maybe_unused]] const Tensor& out) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t huge_page = 2 << 20;
  uintptr_t bytes = out ? size_of(out.dtype) : 0;
  for (int dimension = 0; dimension < out.ndim; ++dimension) bytes *= out.shape[dimension];
  if (bytes < 2 * huge_page) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(out.data);
  const uintptr_t first = (start + huge_page - 1) / huge_page * huge_page;
  madvise(reinterpret_cast<void*>(first), (start + bytes - first) / huge_page * huge_page, MADV_HUGEPAGE);
#endif
}

inline py::handle get_num_threads;  // torch's, set when the module loads

// The whole team or none: OpenMP ends and restarts its threads whenever a team's size changes.
inline int threads_for(double cycles) {
  if (cycles < cycles_a_team) return 1;
  const int threads = get_num_threads().cast<int>();
  return cycles < threads * cycles_a_thread ? 1 : threads;
}

template <class Call>
void launch(const Kernel<Call>& kernel, const Call& call) {
  Plan plan = kernel.plan(call, 1);
  const int threads = threads_for(plan.cycles);
  if (threads > 1) plan = kernel.plan(call, threads);

  thread_local Workspace workspace;
  const int64_t own_bytes = Workspace::aligned(plan.own_bytes);
  char* memory = workspace.reserve(threads * own_bytes + Workspace::aligned(plan.shared_bytes));
  char* shared = memory + threads * own_bytes;
  const py::gil_scoped_release released;
  if (threads == 1) {
    kernel.run(call, {0, 1, memory, shared});
  } else {
#pragma omp parallel num_threads(threads)
    {
      const int index = omp_get_thread_num();
      kernel.run(call, {index, omp_get_num_threads(), memory + index * own_bytes, shared});
    }
  }
  workspace.trim();
}

}  // namespace fastlm::cpu
