// How a kernel's threads divide its work and its scratch memory.
//
// Kernels use no function of the C++ library, not even std::min: the linker would keep one copy of it for all
// instruction sets, perhaps one that this CPU cannot run.
#pragma once

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

#include "cpu/calls.h"

#define FASTLM_LAMBDA __attribute__((always_inline))

namespace fastlm::cpu::FASTLM_ISA {

inline constexpr int cache_line = 64;

// Intel's prefetcher follows each 4 KB page separately, and only so far ahead, so reading 8 places at once
// gets half as much again from memory as reading one. AMD's loses a third that way.
#if defined(__AMX_BF16__)
inline constexpr int memory_streams = 8;
#else
inline constexpr int memory_streams = 1;
#endif

// Asks for memory to be brought into the second-level cache.
FASTLM_INLINE void prefetch(const void* line) {
  __builtin_prefetch(line, 0, 2);
}

FASTLM_INLINE void prefetch_bytes(const void* start, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += cache_line)
    prefetch(static_cast<const char*>(start) + offset);
}

// For numbers and for vectors. If either is NaN, the result is b.
template <class T>
FASTLM_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
FASTLM_INLINE T max(T a, T b) {
  return a > b ? a : b;
}

FASTLM_INLINE int64_t divide_up(int64_t count, int64_t step) {
  return (count + step - 1) / step;
}
FASTLM_INLINE int64_t round_up(int64_t count, int64_t step) {
  return divide_up(count, step) * step;
}

struct Range {
  int64_t begin, end;

  FASTLM_INLINE bool empty() const { return begin >= end; }
  FASTLM_INLINE int64_t size() const { return end - begin; }
};

// This worker's run of `count` items that cost the same.
FASTLM_INLINE Range share(const Worker& worker, int64_t count) {
  return {count * worker.index / worker.count, count * (worker.index + 1) / worker.count};
}

// Hands out tasks of unequal cost, in order, to whichever worker is free.
template <class Body>
void for_tasks(const Worker& worker, int64_t count, Body body) {
  if (worker.count == 1) {
    for (int64_t task = 0; task < count; ++task) body(task);
    return;
  }
#pragma omp for schedule(monotonic : dynamic) nowait
  for (int64_t task = 0; task < count; ++task) body(task);
}

inline void barrier(const Worker& worker) {
  if (worker.count > 1) worker.barrier->wait(worker.count);
}

// Cuts scratch memory into arrays. Without memory it only measures, so a plan and a run share one layout.
class Arena {
 public:
  explicit Arena(void* memory = nullptr) : memory_(static_cast<char*>(memory)) {}

  template <class T>
  T* take(int64_t count) {
    T* array = memory_ ? reinterpret_cast<T*>(memory_ + used_) : nullptr;
    used_ += round_up(count * sizeof(T), cache_line);
#if defined(__SANITIZE_ADDRESS__)
    if (memory_) __asan_poison_memory_region(memory_ + used_, cache_line);
    used_ += cache_line;
#endif
    return array;
  }

  int64_t used() const { return used_; }

 private:
  char* memory_;
  int64_t used_ = 0;
};

// The bytes that a Layout's constructor takes from its arena.
template <class Layout, class... Arguments>
int64_t scratch_bytes(const Arguments&... arguments) {
  Arena arena;
  [[maybe_unused]] const Layout layout(arena, arguments...);
  return arena.used();
}

}  // namespace fastlm::cpu::FASTLM_ISA
