// Temperature, top-k, top-p and min-p, and the draw, without sorting. A thread owns a row at a time.
//
// Each filter keeps the tokens above some logit, and the first few at it. That logit is found by quickselect:
// one pass weighs the candidates above a pivot, and another gathers the side that holds the cut. The passes
// shrink geometrically, so a row costs a few vector passes through the cache whatever its distribution.
#include "common/philox.h"
#include "cpu/elements.h"
#include "cpu/functions.h"

namespace fastlm::cpu::FASTLM_ISA {
namespace {

// The draw weighs runs of this many tokens, and then walks through one.
constexpr int64_t run_length = 256;

// Keeps the tokens above `logit`, and the first `ties` of those at it.
struct Cut {
  float logit;
  int64_t ties;
};

// The last vector of logits is padded with NaN, which is neither above, at nor below any pivot.
struct Tokens {
  float* logits;
  float* weights;  // exp((logit - largest) / temperature)
  int64_t count;

  Tokens(Arena& arena, int64_t width)
      : logits(arena.take<float>(width + lanes)), weights(arena.take<float>(width + lanes)), count(width) {}
};

struct Scratch {
  Tokens row, candidates;
  double* run_masses;

  Scratch(Arena& arena, int64_t width)
      : row(arena, width),
        candidates(arena, width),
        run_masses(arena.take<double>(divide_up(width, run_length))) {}
};

// The exponential in one place, so that equal logits always have equal weights.
struct Weigh {
  float largest, factor;

  FASTLM_INLINE Floats operator()(Floats logits) const { return exp2((logits - largest) * factor); }
};

// Top-k is top-p with a weight of 1 for every token.
struct Count {
  FASTLM_INLINE Floats operator()(Floats) const { return splat(1); }
};

// Copies a row as float32. Returns its largest logit, or NaN if it holds one.
template <class T>
float read_row(const T* logits, const Tokens& row) {
  float* copy = row.logits;
  Ints invalid = {};
  const Floats largest = row_max(row.count, [&](int64_t start, auto extent) FASTLM_LAMBDA {
    const Floats x = load(logits + start, extent);
    invalid |= x != x;
    store(copy + start, fill_rest(x, extent, not_a_number));
    return x;
  });
  return sum_across(invalid) ? not_a_number : largest[0];
}

// Fills in the weights and returns their sum.
double weigh_all(const Tokens tokens, Weigh weigh) {
  Doubles total = {};
  for_vectors(tokens.count, [&](int64_t start, auto extent) FASTLM_LAMBDA {
    const Floats weights = fill_rest(weigh(load(tokens.logits + start)), extent, 0);
    store(tokens.weights + start, weights);
    total += widen_and_fold(weights);
  });
  return sum_across(total);
}

struct Split {
  double mass_above;
  int64_t ties;
};

template <bool weighted>
Split split_at(const Tokens tokens, float pivot) {
  Doubles mass = {};
  Ints above = {};
  Ints ties = {};
  for (int64_t start = 0; start < tokens.count; start += lanes) {
    const Floats logits = load(tokens.logits + start);
    ties = logits == pivot ? ties + 1 : ties;
    if constexpr (weighted) {
      mass += widen_and_fold(logits > pivot ? load(tokens.weights + start) : Floats{});
    } else {
      above = logits > pivot ? above + 1 : above;
    }
  }
  return {weighted ? sum_across(mass) : sum_across(above), sum_across(ties)};
}

// Gathers the tokens strictly above or below the pivot into `to`, which may be `from` itself.
template <bool weighted, bool above>
Tokens gather(const Tokens from, float pivot, Tokens to) {
  to.count = 0;
  for (int64_t start = 0; start < from.count; start += lanes) {
    const Floats logits = load(from.logits + start);
    const uint32_t kept = above ? greater_bits(logits, splat(pivot)) : greater_bits(splat(pivot), logits);
    if constexpr (weighted) store(to.weights + to.count, compress(kept, load(from.weights + start)));
    store(to.logits + to.count, compress(kept, logits));
    to.count += __builtin_popcount(kept);
  }
  store(to.logits + to.count, splat(not_a_number));
  return to;
}

// Of nine scattered logits, the one of this rank from the top. Scattering keeps an ordered row from being
// slow.
float pick_pivot(const Tokens& tokens, int rank, uint32_t& random) {
  float samples[9];
  for (float& sample : samples) {
    random = random * 1664525 + 1013904223;
    sample = tokens.logits[random * tokens.count >> 32];
  }
  float pivot = infinity;
  for (float sample : samples) {
    int larger = 0;
    for (float other : samples) larger += other > sample;
    pivot = larger <= rank ? min(pivot, sample) : pivot;
  }
  return pivot;
}

// The cut that keeps the fewest tokens whose weights reach `wanted`. Any `guess` gives the same cut, and a
// good one gives it sooner.
template <class Weight>
Cut find_cut(const Scratch& scratch, Weight weight, double wanted, float guess) {
  constexpr bool weighted = std::is_same_v<Weight, Weigh>;
  Tokens tokens = scratch.row;
  uint32_t random = 1;
  for (float pivot = guess;;) {
    const Split split = split_at<weighted>(tokens, pivot);
    const double each = weight(splat(pivot))[0];
    const double through_ties = split.mass_above + split.ties * each;
    if (split.mass_above >= wanted) {
      tokens = gather<weighted, true>(tokens, pivot, scratch.candidates);
    } else if (through_ties >= wanted) {
      return {pivot, int64_t(__builtin_ceil((wanted - split.mass_above) / each))};
    } else {
      wanted -= through_ties;
      tokens = gather<weighted, false>(tokens, pivot, scratch.candidates);
    }
    // Only rounding leaves no candidate: the tokens down to the pivot fell short by a last place.
    if (tokens.count == 0) return {pivot, split.ties};
    // A count tells where the cut lies, so its pivot aims just below.
    const int rank = weighted ? 4 : min<int>(8, 9 * wanted / tokens.count);
    pivot = pick_pivot(tokens, rank, random);
  }
}

// Sets values[id] to `dropped` for each token that the cut does not keep.
void apply_cut(const Tokens row, Cut cut, float* values, float dropped) {
  const Floats threshold = splat(cut.logit);
  constexpr uint32_t all = (1 << lanes) - 1;
  for (int64_t start = 0; start < row.count; start += lanes) {
    const Floats logits = load(row.logits + start);
    uint32_t drop = greater_bits(threshold, logits);
    uint32_t tied = all & ~drop & ~greater_bits(logits, threshold);
    if (__builtin_popcount(tied) <= cut.ties) {
      cut.ties -= __builtin_popcount(tied);
    } else {
      for (; cut.ties > 0; --cut.ties) tied &= tied - 1;
      drop |= tied;
    }
    store(values + start, select(drop, splat(dropped), load(values + start)));
  }
  store(values + row.count, splat(values == row.logits ? not_a_number : 0));
}

// The cut that keeps every logit from `lowest` up, which need not be a float32.
Cut cut_below(double lowest, int64_t width) {
  const float nearest = max<double>(lowest, -largest_float);
  return {nearest, nearest >= lowest ? width : 0};
}

// Leaves in the row the weights of the tokens that all the filters keep, and zero for the others.
void filter(const Scratch& scratch, float largest, const SamplingOptions& options, int64_t index) {
  const Tokens& row = scratch.row;
  const double temperature = options.temperature[index];
  const Weigh weigh = {largest, exp2_factor(temperature)};
  const int64_t top_k = min(options.top_k[index], row.count);
  if (top_k < row.count) {
    uint32_t random = 0;
    const float guess = pick_pivot(row, 9 * top_k / row.count, random);
    apply_cut(row, find_cut(scratch, Count(), top_k, guess), row.logits, -infinity);
  }
  const double total = weigh_all(row, weigh);
  if (options.top_p[index] < 1) {
    // In a peaked row few tokens weigh more than the mean, and in a flat row about half.
    const float guess = largest + min(0.0, __builtin_log2(total / top_k)) / weigh.factor;
    apply_cut(row, find_cut(scratch, weigh, options.top_p[index] * total, guess), row.weights, 0);
  }
  if (options.min_p[index] > 0) {
    const double reach = options.min_p[index] < 1 ? temperature * __builtin_log(options.min_p[index]) : 0;
    apply_cut(row, cut_below(largest + reach, row.count), row.weights, 0);
  }
}

// Fills in the mass of each run and returns the whole.
double weigh_runs(const Scratch& scratch) {
  const Tokens& row = scratch.row;
  double total = 0;
  for (int64_t first = 0; first < row.count; first += run_length) {
    Doubles mass = {};
    for (int64_t start = first; start < min(first + run_length, row.count); start += lanes) {
      mass += widen_and_fold(load(row.weights + start));
    }
    total += scratch.run_masses[first / run_length] = sum_across(mass);
  }
  return total;
}

// The first item whose cumulative mass exceeds `target`, which is reduced by the mass before that item. If
// rounding leaves none, the last item that has mass.
template <class Mass>
int64_t find_crossing(const Mass* masses, int64_t count, double& target) {
  int64_t last = 0;
  for (int64_t item = 0; item < count; ++item) {
    if (masses[item] > target) return item;
    target -= masses[item];
    last = masses[item] > 0 ? item : last;
  }
  target = infinity;
  return last;
}

int64_t draw(const Scratch& scratch, double uniform) {
  const Tokens& row = scratch.row;
  double target = uniform * weigh_runs(scratch);
  const int64_t first =
      run_length * find_crossing(scratch.run_masses, divide_up(row.count, run_length), target);
  return first + find_crossing(row.weights + first, min(run_length, row.count - first), target);
}

int64_t first_largest(const Tokens& row, float largest) {
  for (int64_t start = 0;; start += lanes) {
    const uint32_t reached = ~greater_bits(splat(largest), load(row.logits + start)) & ((1 << lanes) - 1);
    if (reached) return start + __builtin_ctz(reached);
  }
}

void sample_row(const SamplingCall& call, const Scratch& scratch, int64_t index) {
  const SamplingOptions& options = call.options;
  const Tokens& row = scratch.row;
  float largest;
  with_type(call.logits.dtype, [&]<class T>(T) { largest = read_row(call.logits.at<const T>(index), row); });
  const bool valid = __builtin_isfinite(largest) && options.in_range(index);
  const bool greedy = options.temperature[index] == 0 || options.top_k[index] == 1;
  if (valid && !greedy) filter(scratch, largest, options, index);

  if (call.tokens) {
    *call.tokens.at<int64_t>(index) = !valid   ? -1
                                      : greedy ? first_largest(row, largest)
                                               : draw(scratch, row_uniform(options, index));
    return;
  }
  float* probs = call.probs.at<float>(index);
  if (!valid) {
    for (int64_t id = 0; id < row.count; ++id) probs[id] = not_a_number;
  } else if (greedy) {
    fill_zeros(probs, row.count);
    probs[first_largest(row, largest)] = 1;
  } else {
    const float total = weigh_runs(scratch);
    for_vectors(row.count, [&](int64_t start, auto extent) FASTLM_LAMBDA {
      store(probs + start, load(row.weights + start) / total, extent);
    });
  }
}

Plan plan(const SamplingCall& call, int) {
  const int64_t rows = call.logits.shape[0];
  const int64_t width = call.logits.shape[1];
  return {rows == 1 ? 0 : rows * (1000 + 30.0 * width / lanes), scratch_bytes<Scratch>(width)};
}

void run(const SamplingCall& call, const Worker& worker) {
  const FlushSubnormals flush;
  Arena arena(worker.own);
  const Scratch scratch(arena, call.logits.shape[1]);
  for_tasks(worker, call.logits.shape[0], [&](int64_t index) { sample_row(call, scratch, index); });
}

}  // namespace

extern constinit const Kernel<SamplingCall> sampling = {plan, run};

}  // namespace fastlm::cpu::FASTLM_ISA
