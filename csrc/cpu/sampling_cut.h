// Finds where top-k or top-p cuts a row, exactly and without sorting.
//
// The search is quickselect: one pass weighs the tokens above a pivot, and another gathers the side that
// holds the cut. A wide row is first narrowed, in one pass, to the band where a sample of it puts the cut. A
// wrong guess costs time and nothing else.
#pragma once

#include "cpu/elements.h"
#include "cpu/functions.h"

namespace fastlm::cpu::FASTLM_ISA {

// Keeps the tokens above `logit`, and the first `ties` of those at it.
struct Cut {
  float logit;
  int64_t ties;

  // Which of the next logits it keeps. This uses up their ties.
  FASTLM_INLINE uint32_t pass(Floats logits) {
    const uint32_t above = greater_bits(logits, splat(logit));
    const uint32_t tied = equal_bits(logits, splat(logit));
    uint32_t dropped = 0;
    if (count_lanes(tied) <= ties) {
      ties -= count_lanes(tied);
    } else {
      for (dropped = tied; ties > 0; --ties) dropped &= dropped - 1;
    }
    return above | (tied ^ dropped);
  }
};

struct Tokens {
  const float* logits;
  const float* weights;  // null where each token weighs 1, which makes top-p into top-k
  int64_t count;

  // Beyond the row it is NaN, which is neither above, at nor below any logit.
  template <class Extent>
  FASTLM_INLINE Floats logits_at(int64_t start, Extent extent) const {
    return fill_rest(load(logits + start, extent), extent, not_a_number);
  }
};

// Room for the tokens of a row, and for a whole vector to be stored at their end.
struct TokenBuffer {
  float* logits;
  float* weights;

  TokenBuffer(Arena& arena, int64_t width)
      : logits(arena.take<float>(width + lanes)), weights(arena.take<float>(width + lanes)) {}
};

// exp((logit - largest) / temperature). It is computed here alone, so that equal logits weigh the same.
struct Weigh {
  float largest, factor;

  FASTLM_INLINE Floats operator()(Floats logits) const { return exp2((logits - largest) * factor); }

  // Returns the sum of the weights.
  double fill(const float* logits, int64_t count, float* weights) const {
    const Weigh weigh = *this;
    Doubles total = {};
    for_vectors(count, [&](int64_t start, auto extent) FASTLM_LAMBDA {
      const Floats weight = fill_rest(weigh(load(logits + start, extent)), extent, 0);
      store(weights + start, weight);
      total += widen_and_fold(weight);
    });
    return sum_across(total);
  }
};

class CutFinder {
 public:
  CutFinder(Arena& arena, int64_t width)
      : candidates_(arena, width), sample_(arena, min(width, most_samples)) {}

  // The cut that keeps the fewest tokens whose weights reach `wanted` of the `total`.
  Cut find(const Tokens& row, Weigh weigh, double wanted, double total) const {
    if (row.count >= 16 * fewest_samples) {
      const Band band = guess_band(row, weigh, wanted, total);
      Tokens within = {candidates_.logits, row.weights ? candidates_.weights : nullptr, 0};
      const double above =
          row.weights ? narrow<true>(row, band, within.count) : narrow<false>(row, band, within.count);
      const double mass =
          row.weights ? weigh.fill(within.logits, within.count, candidates_.weights) : within.count;
      if (above < wanted && wanted <= above + mass) return search(within, weigh, wanted - above);
    }
    return search(row, weigh, wanted);
  }

 private:
  static constexpr int64_t fewest_samples = 256;
  static constexpr int64_t most_samples = 2048;

  // The logits from low to high, both included.
  struct Band {
    float low, high;
  };

  struct Split {
    double mass_above;
    int64_t ties;
  };

  // Scatters picks over a row, so that no order of its logits is slow.
  struct Scatter {
    uint32_t state = 0;

    int64_t next(int64_t count) {
      state = state * 1664525 + 1013904223;
      return state * count >> 32;
    }
  };

  Band guess_band(const Tokens& row, Weigh weigh, double wanted, double total) const {
    const int64_t count = max(fewest_samples, min(most_samples, row.count / 64));
    const int64_t spacing = row.count / count;
    Scatter scatter;
    for (int64_t index = 0; index < count; ++index) {
      sample_.logits[index] = row.logits[index * spacing + scatter.next(spacing)];
    }
    const Tokens counted = {sample_.logits, nullptr, count};
    const double share = double(count) / row.count;
    double rank = wanted * share;
    if (row.weights) {
      // A sample misses the few heavy tokens above the cut, but weighs the many light ones below it well.
      const double kept = weigh.fill(sample_.logits, count, sample_.weights) - (total - wanted) * share;
      const Cut cut =
          kept > 0 ? search({sample_.logits, sample_.weights, count}, weigh, kept) : Cut{infinity, 0};
      rank = split_at<false>(counted, cut.logit).mass_above + cut.ties;
    }
    const double margin = 6 + 2.5 * __builtin_sqrt(rank);
    return {rank + margin < count ? search(counted, weigh, rank + margin).logit : -infinity,
            rank - margin > 0 ? search(counted, weigh, rank - margin).logit : infinity};
  }

  // Gathers the band's logits as the candidates, and returns the mass above it.
  template <bool weighted>
  double narrow(const Tokens row, const Band band, int64_t& gathered) const {
    float* const to = candidates_.logits;
    int64_t count = 0;
    int64_t above = 0;
    Doubles mass = {};
    for_vectors(row.count, [&](int64_t start, auto extent) FASTLM_LAMBDA {
      const Floats logits = row.logits_at(start, extent);
      const uint32_t higher = greater_bits(logits, splat(band.high));
      const uint32_t within = at_least_bits(logits, splat(band.low)) ^ higher;
      if constexpr (weighted) {
        mass += widen_and_fold(logits > band.high ? load(row.weights + start) : Floats{});
      } else {
        above += count_lanes(higher);
      }
      store(to + count, compress(within, logits));
      count += count_lanes(within);
    });
    gathered = count;
    return weighted ? sum_across(mass) : above;
  }

  Cut search(Tokens tokens, Weigh weigh, double wanted) const {
    const bool weighted = tokens.weights;
    Scatter scatter;
    while (true) {
      const float pivot = pick_pivot(tokens, scatter);
      const Split split = weighted ? split_at<true>(tokens, pivot) : split_at<false>(tokens, pivot);
      const double each = weighted ? weigh(splat(pivot))[0] : 1;
      const double through_ties = split.mass_above + split.ties * each;
      const bool higher = split.mass_above >= wanted;
      if (!higher && through_ties >= wanted) {
        return {pivot, min<int64_t>(split.ties, __builtin_ceil((wanted - split.mass_above) / each))};
      }
      if (!higher) wanted -= through_ties;
      tokens = gather(tokens, pivot, higher);
      // Only rounding leaves no candidate: the tokens down to the pivot fell short by a last place.
      if (tokens.count == 0) return {pivot, split.ties};
    }
  }

  // The median of three.
  static float pick_pivot(const Tokens& tokens, Scatter& scatter) {
    const float first = tokens.logits[scatter.next(tokens.count)];
    const float second = tokens.logits[scatter.next(tokens.count)];
    const float third = tokens.logits[scatter.next(tokens.count)];
    return max(min(first, second), min(max(first, second), third));
  }

  template <bool weighted>
  static Split split_at(const Tokens tokens, float pivot) {
    Doubles mass = {};
    int64_t above = 0;
    int64_t ties = 0;
    for_vectors(tokens.count, [&](int64_t start, auto extent) FASTLM_LAMBDA {
      const Floats logits = tokens.logits_at(start, extent);
      ties += count_lanes(equal_bits(logits, splat(pivot)));
      if constexpr (weighted) {
        mass += widen_and_fold(logits > pivot ? load(tokens.weights + start, extent) : Floats{});
      } else {
        above += count_lanes(greater_bits(logits, splat(pivot)));
      }
    });
    return {weighted ? sum_across(mass) : above, ties};
  }

  // Makes the tokens strictly above, or below, the pivot the candidates, which `from` may already be.
  Tokens gather(const Tokens from, float pivot, bool higher) const {
    const TokenBuffer to = candidates_;
    int64_t count = 0;
    for_vectors(from.count, [&](int64_t start, auto extent) FASTLM_LAMBDA {
      const Floats logits = from.logits_at(start, extent);
      const uint32_t kept = higher ? greater_bits(logits, splat(pivot)) : greater_bits(splat(pivot), logits);
      if (from.weights) store(to.weights + count, compress(kept, load(from.weights + start, extent)));
      store(to.logits + count, compress(kept, logits));
      count += count_lanes(kept);
    });
    return {to.logits, from.weights ? to.weights : nullptr, count};
  }

  const TokenBuffer candidates_, sample_;
};

}  // namespace fastlm::cpu::FASTLM_ISA
