// How a kernel's threads divide its work and its scratch memory.
//
// Kernels use no function of the C++ library, not even std::min: the linker would keep one copy of it for all
// instruction sets, perhaps one that this CPU cannot run.
#pragma once

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

#include "cpu/calls.h"
#include "cpu/openmp.h"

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

// Asks for memory to be brought into the second-level cache. A function that does nothing else must be
// inlined, or GCC finds that it has no effect and drops the call.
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

// `share`, for workers of unequal speed: one that has finished takes over the end of a neighbour's run.
// body(items, may_begin) works through them in order, while may_begin() holds. Use it once between barriers.
template <class Body>
void for_shares(const Worker& worker, int64_t count, Body body) {
  constexpr int most_neighbours = 3;
  const auto unclaimed = [](Range run, uint64_t counts) {
    return run.size() - int64_t(uint32_t(counts) + (counts >> 32));
  };
  const Range own = share(worker, count);
  bool is_contested = worker.count > 1;
  const auto may_begin = [&]() FASTLM_LAMBDA {
    return !is_contested || unclaimed(own, __atomic_fetch_add(&worker.team->claims[worker.index].counts, 1,
                                                              __ATOMIC_RELAXED)) > 0;
  };
  body(own, may_begin);
  is_contested = false;
  for (int distance = 1; distance < min(worker.count, most_neighbours + 1); ++distance) {
    const int neighbour = (worker.index + distance) % worker.count;
    const Range run = share({neighbour, worker.count}, count);
    uint64_t* shared = &worker.team->claims[neighbour].counts;
    while (true) {
      uint64_t counts = __atomic_load_n(shared, __ATOMIC_RELAXED);
      const int64_t half = (unclaimed(run, counts) + 1) / 2;
      const int64_t end = run.end - (counts >> 32);
      if (half <= 0) break;
      if (__atomic_compare_exchange_n(shared, &counts, counts + (half << 32), false, __ATOMIC_RELAXED,
                                      __ATOMIC_RELAXED))
        body(Range{end - half, end}, may_begin);
    }
  }
}

// Hands out tasks of unequal cost, in order, to whichever worker is free.
template <class Body>
void for_tasks(const Worker& worker, int64_t count, Body body) {
  if (worker.count == 1) {
    for (int64_t task = 0; task < count; ++task) body(task);
    return;
  }
  long task, end;
  for (bool more = GOMP_loop_dynamic_start(0, count, 1, 1, &task, &end); more;
       more = GOMP_loop_dynamic_next(&task, &end)) {
    body(int64_t{task});
  }
  GOMP_loop_end_nowait();
}

inline void barrier(const Worker& worker) {
  if (worker.count > 1) worker.team->wait(worker.index, worker.count);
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
