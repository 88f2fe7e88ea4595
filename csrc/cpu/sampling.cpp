// Temperature, top-k, top-p and min-p, and the draw. A thread owns a row at a time, and makes about four
// vector passes over it whatever its distribution: the maximum, the weights, the cut (sampling_cut.h) and the
// draw. Top-k comes before the weights, and leaves the later passes only its own tokens.
#include "common/philox.h"
#include "cpu/sampling_cut.h"

namespace fastlm::cpu::FASTLM_ISA {
namespace {

// The draw weighs runs of this many tokens, and then walks through one.
constexpr int64_t run_length = 256;
// Taking a task costs as much as a narrow row, so one has at least this many logits.
constexpr int64_t task_logits = 256;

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

class Sampler {
 public:
  Sampler(Arena& arena, const SamplingCall& call)
      : call_(call),
        width_(call.logits.shape[1]),
        finder_(arena, width_),
        buffer_(arena, width_),
        id_buffer_(arena.take<int32_t>(width_ + lanes)),
        run_masses_(arena.take<double>(divide_up(width_, run_length))),
        run_ties_(arena.take<int64_t>(divide_up(width_, run_length))) {}

  void sample(int64_t index) {
    const SamplingOptions& options = call_.options;
    float largest = 0;
    with_type(call_.logits.dtype, [&]<class T>(T) { largest = read(call_.logits.at<const T>(index)); });
    const bool valid = __builtin_isfinite(largest) && options.in_range(index);
    const bool greedy = options.temperature[index] == 0 || options.top_k[index] == 1;
    if (valid && !greedy) filter(largest, index);

    if (call_.tokens) {
      *call_.tokens.at<int64_t>(index) = !valid   ? -1
                                         : greedy ? first_at(largest)
                                                  : draw(row_uniform(options, index));
      return;
    }
    float* probs = call_.probs.at<float>(index);
    if (!valid) {
      for (int64_t id = 0; id < width_; ++id) probs[id] = not_a_number;
    } else if (greedy) {
      fill_zeros(probs, width_);
      probs[first_at(largest)] = 1;
    } else {
      write_probs(probs);
    }
  }

 private:
  // Opens a row, as float32. Returns its largest logit, or NaN if it holds one.
  template <class T>
  float read(const T* logits) {
    constexpr bool in_place = std::is_same_v<T, float>;
    float* copy = buffer_.logits;
    row_ = {in_place ? reinterpret_cast<const float*>(logits) : copy, nullptr, width_};
    ids_ = nullptr;
    uint32_t numbers = all_lanes;
    const Floats largest = row_max(width_, [&](int64_t start, auto extent) FASTLM_LAMBDA {
      const Floats x = load(logits + start, extent);
      numbers &= equal_bits(x, x);
      if (!in_place) store(copy + start, x);
      return x;
    });
    return numbers == all_lanes ? largest[0] : not_a_number;
  }

  int64_t first_at(float logit) const {
    int64_t id = 0;
    while (id + lanes < width_ && !equal_bits(load(row_.logits + id), splat(logit))) id += lanes;
    while (id + 1 < width_ && row_.logits[id] != logit) ++id;
    return id;
  }

  // Leaves the row with its weights, and `cut_` as the stricter of top-p and min-p.
  void filter(float largest, int64_t index) {
    const SamplingOptions& options = call_.options;
    const double temperature = options.temperature[index];
    const Weigh weigh = {largest, exp2_factor(temperature)};
    if (options.top_k[index] < width_) keep_only(finder_.find(row_, weigh, options.top_k[index], width_));
    const double total = weigh.fill(row_.logits, row_.count, buffer_.weights);
    row_.weights = buffer_.weights;

    cut_ = {-infinity, 0};
    if (options.top_p[index] < 1) cut_ = finder_.find(row_, weigh, options.top_p[index] * total, total);
    if (const double min_p = options.min_p[index]; min_p > 0) {
      const double lowest = min_p < 1 ? largest + temperature * __builtin_log(min_p) : largest;
      const float nearest = max<double>(lowest, -largest_float);
      const Cut cut = {nearest, nearest >= lowest ? width_ : 0};
      if (cut.logit > cut_.logit || (cut.logit == cut_.logit && cut.ties < cut_.ties)) cut_ = cut;
    }
  }

  // Shortens the row to the tokens that a cut keeps, still in the order of their ids.
  void keep_only(Cut cut) {
    const Tokens row = row_;
    float* logits = buffer_.logits;
    int32_t* ids = id_buffer_;
    int64_t count = 0;
    for_vectors(row.count, [&](int64_t start, auto extent) FASTLM_LAMBDA {
      const Floats x = row.logits_at(start, extent);
      const uint32_t kept = cut.pass(x);
      if (!kept) return;
      store(logits + count, compress(kept, x));
      store_bytes(ids + count, compress(kept, Floats(lane_numbers() + int32_t(start))));
      count += count_lanes(kept);
    });
    row_ = {logits, nullptr, count};
    ids_ = ids;
  }

  // Calls use(offset, weights, extent) over a stretch of the row, with zero for the tokens that the cut
  // drops.
  template <class Use>
  FASTLM_INLINE void for_kept(Range stretch, Cut& cut, Use use) const {
    const Tokens row = {row_.logits + stretch.begin, row_.weights + stretch.begin, stretch.size()};
    for_vectors(row.count, [&](int64_t offset, auto extent) FASTLM_LAMBDA {
      use(offset, select(cut.pass(row.logits_at(offset, extent)), load(row.weights + offset), Floats{}),
          extent);
    });
  }

  Range run(int64_t index) const { return {index * run_length, min((index + 1) * run_length, row_.count)}; }

  // Notes each run's mass and the ties left at its start. Returns the whole mass.
  double weigh_runs() const {
    Cut cut = cut_;
    double total = 0;
    for (int64_t index = 0; index < divide_up(row_.count, run_length); ++index) {
      run_ties_[index] = cut.ties;
      Doubles mass = {};
      for_kept(run(index), cut,
               [&](int64_t, Floats weights, auto) FASTLM_LAMBDA { mass += widen_and_fold(weights); });
      run_masses_[index] = sum_across(mass);
      total += run_masses_[index];
    }
    return total;
  }

  int64_t draw(double uniform) const {
    double target = uniform * weigh_runs();
    const int64_t index = find_crossing(run_masses_, divide_up(row_.count, run_length), target);
    Cut cut = {cut_.logit, run_ties_[index]};
    float kept[run_length];
    for_kept(run(index), cut,
             [&](int64_t offset, Floats weights, auto) FASTLM_LAMBDA { store(kept + offset, weights); });
    const int64_t place = run(index).begin + find_crossing(kept, run(index).size(), target);
    return ids_ ? ids_[place] : place;
  }

  void write_probs(float* probs) const {
    const float total = weigh_runs();
    float* to = ids_ ? buffer_.weights : probs;
    Cut cut = cut_;
    for_kept({0, row_.count}, cut, [=](int64_t start, Floats weights, auto extent) FASTLM_LAMBDA {
      store(to + start, weights / total, extent);
    });
    if (!ids_) return;
    fill_zeros(probs, width_);
    for (int64_t place = 0; place < row_.count; ++place) probs[ids_[place]] = to[place];
  }

  const SamplingCall& call_;
  const int64_t width_;
  const CutFinder finder_;
  const TokenBuffer buffer_;
  int32_t* const id_buffer_;
  double* const run_masses_;
  int64_t* const run_ties_;

  Tokens row_;
  const int32_t* ids_;  // of the row's tokens, once top-k has shortened it
  Cut cut_;
};

Plan plan(const SamplingCall& call, int) {
  const int64_t rows = call.logits.shape[0];
  return {rows == 1 ? 0 : rows * (1000 + 30.0 * call.logits.shape[1] / lanes), scratch_bytes<Sampler>(call)};
}

void run(const SamplingCall& call, const Worker& worker) {
  const FlushSubnormals flush;
  Arena arena(worker.own);
  Sampler sampler(arena, call);
  const int64_t rows = call.logits.shape[0];
  const int64_t step = divide_up(task_logits, call.logits.shape[1]);
  for_tasks(worker, divide_up(rows, step), [&](int64_t task) {
    for (int64_t index = task * step; index < min((task + 1) * step, rows); ++index) sampler.sample(index);
  });
}

}  // namespace

extern constinit const Kernel<SamplingCall> sampling = {plan, run};

}  // namespace fastlm::cpu::FASTLM_ISA
