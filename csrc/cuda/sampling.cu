// Sampling with temperature, top-k, top-p and min-p, in one launch with no sort and no host wait.
//
// A cluster of blocks owns a row, and each warp a run of it, so warps stand in id order. One pass finds the
// largest logit and the total, select.cuh finds each cut, and a last pass gives each warp its kept mass; the
// warp in which the random number falls finds the token. At small batch the barriers between passes bound
// it, at large batch the instructions for each logit.
#include "common/checks.h"
#include "common/philox.h"
#include "cuda/normaliser.cuh"
#include "cuda/select.cuh"
#include "cuda/softmax.cuh"

namespace fastlm::cuda {
namespace {

constexpr int kLoadsInFlight = 4;
constexpr int kMassBits = 40;  // a row's masses add up to between 2**40 and 2**41
constexpr uint32_t kAllTies = 1 << 30;

struct SamplingArguments {
  Tensor logits, result;
  bool probs;
  SamplingOptions options;
  int cluster;
};

// Keeps the logits above `value`, and the first `ties` that equal it.
struct Cut {
  float value = -INFINITY;
  uint32_t ties = 0;
};

// What a run of the row holds: the mass above the cut, and how many logits equal it.
struct Tally {
  Weight mass = 0;
  uint32_t ties = 0;

  __device__ __forceinline__ Tally operator+(Tally other) const {
    return {mass + other.mass, ties + other.ties};
  }
  __device__ __forceinline__ Tally operator-(Tally other) const {
    return {mass - other.mass, ties - other.ties};
  }
  __device__ __forceinline__ Tally summed() const { return {warp_sum(mass), warp_sum(ties)}; }
  __device__ __forceinline__ Tally scanned() const { return {warp_scan(mass), warp_scan(ties)}; }
  __device__ __forceinline__ Tally of_lane(int lane) const {
    return {__shfl_sync(kAllLanes, mass, lane), __shfl_sync(kAllLanes, ties, lane)};
  }
};

struct Tallies {
  Tally before, own;  // of the warps before this one, and of this warp
  Tally all;
};

// Packs of the row.
struct Run {
  int begin, end;

  // One of `count` equal parts, each a whole number of packs for every lane.
  __device__ __forceinline__ Run part(int index, int count) const {
    const int length = round_up(ceil_div(end - begin, count), kWarp);
    return {begin + index * length, min(begin + (index + 1) * length, end)};
  }
};

struct SamplingMemory {
  Histogram histogram;
  Normaliser<double>::Scratch normaliser;
  Tally warps[kWarp];
  Tally block;
  Tally before_target;  // the run in which the random number falls, and what lies before it
  Run target_run;
};

template <class T>
struct RowSampler {
  static constexpr int kSize = kPackSize<T>;
  const LogitRow<T> row;
  const int blocks;
  SamplingMemory& memory;
  Run run;  // this warp's
  float rate;
  Normaliser<double> total;
  float unit;  // the mass of the largest logit, a power of two
  float min_p = 0;
  Cut cut;

  __device__ __forceinline__ RowSampler(const SamplingArguments& call, int64_t index)
      : row(call.logits, index), blocks(call.cluster), memory(shared_memory<SamplingMemory>()) {
    run = Run{0, row.packs()}.part(rank() * warp_count() + warp_uniform(warp_index()), blocks * warp_count());
    if (threadIdx.x == 0) memory.target_run = {};
    rate = over_temperature(kLog2E, call.options.temperature[index]);
    for_each_batch([&](const auto& packs) { total.add(packs, rate); });
    total.merge_row(rate, blocks, memory.normaliser);
    // The exponent's bits alone round a float down to a power of two.
    unit =
        float(Weight{1} << kMassBits) / same_bits<float>(same_bits<uint32_t>(float(total.sum)) & 0x7F800000);
  }

  __device__ __forceinline__ int rank() const { return blockIdx.x % blocks; }

  template <class Visit>
  __device__ __forceinline__ void for_each_batch(Visit visit) const {
    for (int first = run.begin + lane_index(); first < run.end; first += kLoadsInFlight * kWarp) {
      Pack<T> packs[kLoadsInFlight];
      row.load(packs, first, kWarp, run.end);
      visit(packs);
    }
  }

  // Skips the packs that lie wholly below `least`: nearly all, in a peaked row. The packs take turns in one
  // place, because code that runs once is bound by fetching its instructions.
  template <class Visit>
  __device__ __forceinline__ void for_each(float least, Visit visit) const {
    for_each_batch([&](auto& packs) {
#pragma unroll 1
      for (int turn = 0; turn < kLoadsInFlight; ++turn) {
        if (packs[0].max() >= least) visit(packs[0]);
#pragma unroll
        for (int index = 1; index < kLoadsInFlight; ++index) packs[index - 1] = packs[index];
      }
    });
  }

  __device__ __forceinline__ Weight mass(float x) const {
    return __float2ull_rn(total.weight(x, rate) * unit);
  }

  // The logit's weight, or 0 if min-p drops it.
  __device__ __forceinline__ float kept_weight(float x) const {
    const float weight = total.weight(x, rate);
    return weight >= min_p ? weight : 0;
  }

  __device__ __forceinline__ void count(Tally& tally, float x) const {
    const float weight = kept_weight(x);
    tally.mass += __float2ull_rn(x > cut.value ? weight * unit : 0);
    tally.ties += x == cut.value;
  }

  __device__ __forceinline__ void count(Tally& tally, const Pack<T>& pack) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) count(tally, pack[i]);
  }

  // The kept mass of a run that starts at the row's start.
  __device__ __forceinline__ Weight kept_mass(Tally tally) const {
    return tally.mass + min(tally.ties, cut.ties) * __float2ull_rn(kept_weight(cut.value) * unit);
  }

  __device__ __forceinline__ Tallies tally_block() const {
    Tally own;
    for_each(fmaxf(cut.value, -FLT_MAX), [&](const Pack<T>& pack) { count(own, pack); });
    own = own.summed();
    if (lane_index() == 0) memory.warps[warp_index()] = own;
    __syncthreads();
    const Tally warps = (lane_index() < warp_count() ? memory.warps[lane_index()] : Tally{}).scanned();
    return {warps.of_lane(warp_index()) - own, own, warps.of_lane(kWarp - 1)};
  }

  __device__ __forceinline__ Tallies tally_row() const {
    const Tallies block = tally_block();
    if (blocks == 1) return block;
    if (threadIdx.x == 0) memory.block = block.all;
    cluster_sync(blocks);
    const Tally cluster =
        (lane_index() < blocks ? *in_block(&memory.block, lane_index()) : Tally{}).scanned();
    return {cluster.of_lane(rank()) - block.all + block.before, block.own, cluster.of_lane(kWarp - 1)};
  }

  // `halvings` says how far below the largest weight the search may stop.
  template <class Weigh>
  __device__ __forceinline__ Crossing cross(Weigh weigh, float halvings, Weight target) const {
    const float floor = fmaxf(total.max - halvings / rate, cut.value);
    const auto each = [&](float least, auto visit) { for_each(least, visit); };
    return select<T>(each, weigh, total.max, floor, target, blocks, memory.histogram);
  }

  __device__ __forceinline__ void keep_top_k(uint32_t k) {
    // Past 150 halvings a float32 weight is 0, whether or not the token is among the k.
    const Crossing crossing = cross([](float x) { return Weight{x != -INFINITY}; }, 150, k);
    cut = {crossing.value, static_cast<uint32_t>(crossing.remaining)};
  }

  __device__ __forceinline__ void keep_top_p(double p) {
    const double whole = cut.value == -INFINITY ? total.sum * unit : kept_mass(tally_row().all);
    // Even a whole row of logits this light would not fill half of what top-p drops.
    const float halvings = log2f(2 * row.width * unit / float((1 - p) * whole));
    const Crossing crossing = cross([&](float x) { return mass(x); }, halvings, ceil(p * whole));
    const Weight each = mass(crossing.value);
    const uint32_t ties = crossing.remaining ? (crossing.remaining + each - 1) / each : 0;
    if (crossing.value > cut.value) cut = {crossing.value, kAllTies};
    if (crossing.value == cut.value) cut.ties = min(cut.ties, ties);
  }

  // Walks this warp's run in id order: visit(pack, its first column, the tally before it, and through it),
  // until visit is true in some lane.
  template <class Visit>
  __device__ __forceinline__ void walk(Tally before, Visit visit) const {
    for (int first = run.begin; first < run.end; first += kWarp) {
      Pack<T> pack[1];
      row.load(pack, first + lane_index(), 1, run.end);
      Tally own;
      count(own, pack[0]);
      const Tally through = before + own.scanned();
      if (__ballot_sync(kAllLanes, visit(pack[0], row.column(first + lane_index()), through - own, through)))
        return;
      before = through.of_lane(kWarp - 1);
    }
  }

  __device__ __forceinline__ void draw(Tallies tallies, double uniform, int64_t* token) {
    const Weight whole = kept_mass(tallies.all);
    const Weight target = min(static_cast<Weight>(uniform * whole), whole - 1);
    const auto holds_target = [&](Tally from, Tally to) {
      return kept_mass(from) <= target && target < kept_mass(to);
    };
    const auto is_mine = [&] { return holds_target(tallies.before, tallies.before + tallies.own); };

    // One warp would be slow to walk its whole run, so its block shares that run out once more.
    if (lane_index() == 0 && is_mine()) {
      memory.before_target = tallies.before;
      memory.target_run = run;
    }
    __syncthreads();
    if (memory.target_run.end == 0) return;
    run = memory.target_run.part(warp_index(), warp_count());
    tallies = tally_block();
    tallies.before = tallies.before + memory.before_target;
    if (!is_mine()) return;
    walk(tallies.before, [&](const Pack<T>& pack, int column, Tally before, Tally through) {
      if (!holds_target(before, through)) return false;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        count(before, pack[i]);
        column += kept_mass(before) <= target;
      }
      *token = column;
      return true;
    });
  }

  __device__ __forceinline__ void write_probs(const Tallies& tallies, float* probs) const {
    const float scale = unit / kept_mass(tallies.all);
    walk(tallies.before, [&](const Pack<T>& pack, int column, Tally before, Tally) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const bool kept = pack[i] > cut.value || (pack[i] == cut.value && before.ties++ < cut.ties);
        if (row.holds(column + i)) probs[column + i] = kept ? kept_weight(pack[i]) * scale : 0;
      }
      return false;
    });
  }
};

template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    sampling_kernel(const __grid_constant__ SamplingArguments call) {
  await_inputs(call);
  admit_next_kernel();
  const SamplingOptions& options = call.options;
  const int index = blockIdx.x / call.cluster;
  const bool in_range = options.in_range(index);  // which also brings them into L1
  RowSampler<T> sampler(call, index);
  const int width = sampler.row.width;

  if (in_range && sampler.total.sum > 0) {
    const int64_t top_k = options.temperature[index] == 0 ? 1 : options.top_k[index];
    if (top_k == 1) {
      sampler.cut = {sampler.total.max, 1};
    } else {
      if (top_k < width) sampler.keep_top_k(top_k);
      if (options.top_p[index] < 1) sampler.keep_top_p(options.top_p[index]);
    }
    sampler.min_p = options.min_p[index];
    const Tallies tallies = sampler.tally_row();
    if (call.cluster > 1) cluster_release();
    if (call.probs) {
      sampler.write_probs(tallies, call.result.at<float>(index));
    } else {
      sampler.draw(tallies, row_uniform(options, index), call.result.at<int64_t>(index));
    }
  } else {
    if (call.cluster > 1) cluster_release();
    const int thread = sampler.rank() * blockDim.x + threadIdx.x;
    if (call.probs) {
      for (int i = thread; i < width; i += call.cluster * blockDim.x) call.result.at<float>(index)[i] = NAN;
    } else if (thread == 0) {
      *call.result.at<int64_t>(index) = -1;
    }
  }
  if (call.cluster > 1) cluster_wait();
}

}  // namespace

void sample(const Tensor& logits, const Tensor& result, bool probs, const SamplingOptions& options,
            Stream stream) {
  check_sampling(logits, result, probs, options);
  const Gpu& gpu = gpu_of(stream);
  const int64_t rows = logits.shape[0];
  decline_unless(rows < 1 << 27, "there are too many rows");
  const int64_t packs = ceil_div(logits.shape[1] * size_of(logits.dtype), 16);
  // As many blocks as surely make one wave: clusters of 4 or 8 cannot use every multiprocessor.
  const auto is_too_many = [&](int blocks) {
    return rows * blocks > gpu.multiprocessors / (blocks > 2 ? 2 : 1) || blocks * kMaxThreads > packs;
  };
  int cluster = gpu.max_cluster();
  while (cluster > 1 && is_too_many(cluster)) cluster /= 2;
  // Half-size blocks have quicker barriers, and two fit a multiprocessor.
  const int wanted_threads =
      cluster == kMaxCluster || rows > gpu.multiprocessors ? kMaxThreads / 2 : kMaxThreads;
  const unsigned threads = std::min<int64_t>(round_up(packs, kWarp), wanted_threads);
  const Grid grid = {dim3(rows * cluster), dim3(threads), sizeof(SamplingMemory), cluster};
  with_type(logits.dtype, [&]<class T>(T) {
    launch(sampling_kernel<T>, grid, stream, SamplingArguments{logits, result, probs, options, cluster});
  });
}

}  // namespace fastlm::cuda
