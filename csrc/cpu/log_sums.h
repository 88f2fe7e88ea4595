// The peak of each of a few rows and the sum of its exponentials, for log-softmax and cross-entropy. They are
// kept apart, so that a large peak cannot round the sum away.
//
// A narrow row is one long chain of dependent steps. So each step is taken for all the rows before the next,
// and their logarithms are one vector.
#pragma once

#include "cpu/elements.h"
#include "cpu/functions.h"

namespace fastlm::cpu::FASTLM_ISA {

struct LogSums {
  float peaks[lanes], totals[lanes], logarithms[lanes];  // 0, 1 and 0 for a row that is skipped

  // factor_of(row) is as from exp2_factor, or 0 to skip the row. Meanwhile `out` is prefetched, if there is
  // one.
  template <class T, class FactorOf>
  FASTLM_INLINE void measure(const Tensor& x, const Tensor& out, Range rows, FactorOf factor_of) {
    const int64_t width = x.shape[1];
    float factors[lanes];
    store(totals, splat(1));
    for (int lane = 0; lane < rows.size(); ++lane) {
      factors[lane] = factor_of(rows.begin + lane);
      peaks[lane] = factors[lane] ? largest_of(x.at<const T>(rows.begin + lane), width)[0] : 0;
    }
    for (int lane = 0; lane < rows.size(); ++lane) {
      const T* row = x.at<const T>(rows.begin + lane);
      const T* next = x.at<const T>(min(rows.end + lane, x.shape[0] - 1));
      const T* result = out ? out.at<const T>(rows.begin + lane) : next;
      const float peak = peaks[lane];
      const float factor = factors[lane];
      if (!factor) continue;
      totals[lane] = row_sum(width, [=](int64_t start, auto extent) FASTLM_LAMBDA {
        prefetch(next + start);
        prefetch(result + start);
        return exp2((load(row + start, extent) - peak) * factor);
      });
    }
    store(logarithms, logarithm(load(totals)));
  }
};

// Calls body(rows) for runs of them that fit a LogSums, and stay in the first-level cache unless alone.
template <class Body>
FASTLM_INLINE void for_row_runs(Range rows, int64_t width, Body body) {
  const int64_t step = min<int64_t>(lanes, divide_up(2048, width));
  for (int64_t first = rows.begin; first < rows.end; first += step)
    body(Range{first, min(first + step, rows.end)});
}

}  // namespace fastlm::cpu::FASTLM_ISA
