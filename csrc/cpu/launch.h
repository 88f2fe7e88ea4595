// Runs one kernel from Python, or a recorded program of them.
#pragma once

#include <sys/mman.h>

#include <vector>

#include "cpu/checks.h"
#include "cpu/team.h"

namespace fastlm::cpu {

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

template <class Call>
class KernelTask final : public Task {
 public:
  KernelTask(const Kernel<Call>& kernel, const Call& call) : kernel_(kernel), call_(call) {}

  Plan plan(int threads) const override { return kernel_.plan(call_, threads); }
  void run(const Worker& worker) const override { kernel_.run(call_, worker); }
  void check_again() override { check_indices(call_); }

 private:
  const Kernel<Call>& kernel_;
  Call call_;
};

// Calls that are recorded once, and repeated in one parallel region. Lengths, pages and ids are checked
// before each repeat, so none of the calls may write those of another.
class Program {
 public:
  static inline thread_local Program* recording = nullptr;

  // Runs kernel(*arguments) and keeps what it launches, and the arguments whose memory that points to.
  void record(const py::function& kernel, const py::tuple& arguments) {
    arguments_.push_back(arguments);
    recording = this;
    const std::unique_ptr<Program, void (*)(Program*)> stop(this, [](Program*) { recording = nullptr; });
    kernel(*arguments);
  }

  void add(std::unique_ptr<Task> task) {
    list_.push_back(task.get());
    tasks_.push_back(std::move(task));
  }

  void run(int threads) {
    require(threads > 0, "threads must be at least 1");
    for (const auto& task : tasks_) task->check_again();
    run_tasks(list_, threads);
  }

 private:
  std::vector<py::tuple> arguments_;
  std::vector<std::unique_ptr<Task>> tasks_;
  std::vector<Task*> list_;
};

template <class Call>
void launch(const Kernel<Call>& kernel, const Call& call) {
  KernelTask task(kernel, call);
  Task* const list[] = {&task};
  run_tasks(list);
  if (Program::recording) Program::recording->add(std::make_unique<KernelTask<Call>>(task));
}

}  // namespace fastlm::cpu
