// Prefetches a run of panels, in step with the products that read it. They announce each row of a panel, and
// each step of 16 rows.
#pragma once

#include "cpu/worker.h"

namespace fastlm::cpu::FASTLM_ISA {

// A row of a panel holds one depth of float32, or two of a half type.
inline constexpr int panel_row_bytes = panel_width * sizeof(float);
inline constexpr int rows_a_step = 16;

struct PanelRun {
  uintptr_t start;
  int64_t panels, panel_bytes;
  int64_t row_bytes;  // as stored
  int64_t passes;     // over each panel, which share out the asking for what follows
};

#if defined(__AMX_BF16__)
class Prefetch {
 public:
  explicit Prefetch(const PanelRun& run)
      : first_page_(run.start / page * page),
        begin_(run.start - first_page_),
        bytes_(run.panels * run.panel_bytes),
        pace_(divide_up(rows_a_step * run.row_bytes, run.passes)),
        due_(memory_streams * page + (run.passes > 1 ? run.panel_bytes : 0)) {}

  FASTLM_INLINE void before_row() {}

  FASTLM_INLINE void before_step() {
    due_ += pace_;
    for (; asked_ < due_; asked_ += piece) {
      // Successive pieces go to the pages of a window in turn.
      constexpr uint64_t window = memory_streams * page;
      const uint64_t index = asked_ % window / piece;
      const uint64_t offset =
          asked_ / window * window + index % memory_streams * page + index / memory_streams * piece;
      const bool within = offset - begin_ < bytes_;
      if (within) prefetch_bytes(reinterpret_cast<const void*>(first_page_ + offset), piece);
    }
  }

 private:
  static constexpr uint64_t page = 4096;
  static constexpr uint64_t piece = 4 * cache_line;
  uintptr_t first_page_;
  uint64_t begin_;  // this and the rest count bytes, from the first page
  uint64_t bytes_, pace_;
  uint64_t due_;
  uint64_t asked_ = 0;
};
#else
// Two lines at a time, among the arithmetic, stream a fifth faster on AMD's cores than a step's worth at
// once.
class Prefetch {
 public:
  explicit Prefetch(const PanelRun& run)
      : next_(run.start + distance +
              (run.passes > 4   ? run.panel_bytes
               : run.passes > 1 ? 2 * distance
                                : 0)),
        half_pace_(divide_up(run.row_bytes, 2 * run.passes)) {}

  FASTLM_INLINE void before_row() {
    __builtin_prefetch(reinterpret_cast<const void*>(next_));
    __builtin_prefetch(reinterpret_cast<const void*>(next_ + half_pace_));
    next_ += 2 * half_pace_;
  }

  FASTLM_INLINE void before_step() {}

 private:
  // Enough for memory's delay. A few passes need a lead of one run of the depth more, and many of a panel.
  static constexpr int64_t distance = 8 << 10;
  uintptr_t next_, half_pace_;
};
#endif

}  // namespace fastlm::cpu::FASTLM_ISA
