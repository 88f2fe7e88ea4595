// activation(norm(x) @ weight.T + bias) + residual, on a packed weight.
//
// The rows of x are taken a slab at a time: normalised and laid out for the product, where they stay in the
// cache. A thread starts on a run of panels, which is one stretch of memory, and prefetches ahead of itself.
// A few rows are bound by reading the weight, and many by arithmetic.
#include "cpu/functions.h"
#include "cpu/norm.h"
#include "cpu/product.h"

namespace fastlm::cpu::FASTLM_ISA {
namespace {

// Up to this many rows, each thread lays them all out for itself, which costs less than a barrier.
constexpr int64_t private_rows = 4;
constexpr int64_t slab_bytes = 640 << 10;  // leaves room for panels in a second-level cache of 1 MB

// What rows of T are laid out as, to meet a Weight.
template <class T, class Weight>
using LeftOf = std::conditional_t<has_amx && std::is_same_v<T, float> && std::is_same_v<Weight, BFloat16>,
                                  Triple, Operand<T>>;

template <class Left>
struct Slab {
  int64_t stride, rows;

  explicit Slab(const LinearCall& call) : stride(spread_stride<Left>(call.weight.padded_depth())) {
    // Each slab reads the whole weight again, so even the deepest has enough rows to hide that.
    const int64_t most = max<int64_t>(4 * tile_rows, slab_bytes / (stride * sizeof(Left)));
    rows = round_up(divide_up(call.x.shape[0], divide_up(call.x.shape[0], most)), tile_rows);
  }
};

template <class Left>
struct Scratch {
  RowNorm norm;
  float* normed;  // one row, in x's dtype

  float* sums;
  Left* left;
  float* decoded;  // one panel, in bfloat16

  Scratch(Arena& arena, const LinearCall& call)
      : norm(arena, call.options.norm, call.weight.depth),
        normed(arena.take<float>(call.weight.depth)),
        sums(arena.take<float>(tile_rows * panel_width)),
        left(arena.take<Left>(call.x.shape[0] <= private_rows ? tile_rows * Slab<Left>(call).stride : 0)),
        decoded(arena.take<float>(call.weight.coding.is_used ? call.weight.panel_size() / 2 : 0)) {}
};

template <class T, class Weight, class Left>
void prepare_row(const LinearCall& call, const Scratch<Left>& scratch, int64_t row, Left* left) {
  const T* x = call.x.at<const T>(row);
  if (!call.options.has_norm) return lay_row<Weight>(left, x, call.weight.depth);
  T* normed = reinterpret_cast<T*>(scratch.normed);
  scratch.norm.apply(x, normed, next_row<T>(call.x, row));
  lay_row<Weight>(left, normed, call.weight.depth);
}

// Turns the sums of some rows and one panel into results.
template <class T>
void finish(const LinearCall& call, const float* sums, Range rows, int64_t panel) {
  const LinearOptions& options = call.options;
  const bool gated = options.gated;
  const Activation activation = options.activation;
  const int64_t width = call.out.shape[1];
  const int64_t columns = gated ? panel_width / 2 : panel_width;
  const int64_t first = panel * columns;
  const int64_t out_stride = call.out.stride[0];
  const int64_t residual_stride = options.residual.stride[0];
  const T* bias = options.bias.at<const T>();
  const T* residual = options.residual.at<const T>();
  T* out = call.out.at<T>();
  for_vectors(min(columns, width - first), [=](int64_t start, auto extent) FASTLM_LAMBDA {
    const int64_t column = first + start;
    const Floats shift = bias ? load(bias + column, extent) : Floats{};
    const Floats up_shift = bias && gated ? load(bias + width + column, extent) : Floats{};
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const float* sum = sums + (row - rows.begin) * panel_width + start;
      Floats y = activate<is_coarse<T>>(activation, load(sum) + shift);
      if (gated) y *= load(sum + panel_width / 2) + up_shift;
      if (residual) y += load(residual + row * residual_stride + column, extent);
      store(out + row * out_stride + column, y, extent);
    }
  });
}

// Asked for before the product, what `finish` touches arrives at no cost.
template <class T>
FASTLM_INLINE void prefetch_results(const LinearCall& call, Range rows, int64_t panel) {
  const int64_t columns = call.options.gated ? panel_width / 2 : panel_width;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    prefetch_bytes(call.out.at<T>(row) + panel * columns, columns * sizeof(T));
    if (call.options.residual)
      prefetch_bytes(call.options.residual.at<T>(row) + panel * columns, columns * sizeof(T));
  }
}

// The results of a slab of rows. The workers share its pairs of a panel and a tile of rows, panel by panel.
template <class T, class Weight, class Left>
void multiply_slab(const LinearCall& call, const Worker& worker, const Left* left, int64_t left_stride,
                   Range rows, const Scratch<Left>& scratch) {
  const PackedWeight& weight = call.weight;
  const char* all_panels = static_cast<const char*>(weight.panels);
  const int64_t tiles = divide_up(rows.size(), tile_rows);
  const int64_t panel_bytes = weight.panel_bytes();
  const Multiplier<Left> multiply(rows.size());
  // Prefetches cost the vector units' loop a twentieth of its speed, so a panel's first tiles do them all.
  const int64_t fetching_rows = uses_amx<Left> ? rows.size() : min<int64_t>(rows.size(), 4 * tile_rows);
  for_shares(worker, weight.panel_count() * tiles, [&](Range pairs, auto may_begin) {
    const Range panels = {pairs.begin / tiles, divide_up(pairs.end, tiles)};
    Prefetch prefetch({.start = reinterpret_cast<uintptr_t>(all_panels + panels.begin * panel_bytes),
                       .panels = panels.size(),
                       .panel_bytes = panel_bytes,
                       .row_bytes = weight.coding.is_used ? panel_row_bytes * 3 / 4 : panel_row_bytes,
                       .passes = multiply.passes(fetching_rows)});
    for (int64_t pair = pairs.begin; pair < pairs.end && may_begin(); ++pair) {
      const int64_t panel = pair / tiles;
      const int64_t first = pair % tiles * tile_rows;
      const int count = min<int64_t>(tile_rows, rows.size() - first);
      const Range tile = {rows.begin + first, rows.begin + first + count};
      prefetch_results<T>(call, tile, panel);
      Product<Left, Weight> product = {
          .left = left + first * left_stride,
          .left_stride = left_stride,
          .panel = reinterpret_cast<const Weight*>(all_panels + panel * panel_bytes),
          .result = scratch.sums,
          .result_stride = panel_width,
          .rows = count,
          .depth = weight.depth,
          .rereads_panel = tiles > 1};
      if (weight.coding.is_used) product.panel = reinterpret_cast<const Weight*>(scratch.decoded);
      if (weight.coding.is_used && (first == 0 || pair == pairs.begin)) {
        Decoder decoder(weight, panel);
        product.decoder = &decoder;
        multiply(product, &prefetch);
      } else {
        multiply(product, first < fetching_rows ? &prefetch : nullptr);
      }
      finish<T>(call, scratch.sums, tile, panel);
    }
  });
}

template <class T, class Weight>
void linear(const LinearCall& call, const Worker& worker) {
  using Left = LeftOf<T, Weight>;
  const int64_t all_rows = call.x.shape[0];
  const Slab<Left> slab(call);
  Arena arena(worker.own);
  Scratch<Left> scratch(arena, call);
  scratch.norm.read_parameters();
  const Worker preparer = all_rows <= private_rows ? Worker{0, 1, nullptr, scratch.left, nullptr} : worker;
  Left* left = static_cast<Left*>(preparer.shared);

  for (int64_t first = 0; first < all_rows; first += slab.rows) {
    const Range rows = {first, min(first + slab.rows, all_rows)};
    if (first > 0) barrier(preparer);
    const Range mine = share(preparer, rows.size());
    for (int64_t row = mine.begin; row < mine.end; ++row) {
      prepare_row<T, Weight>(call, scratch, first + row, left + row * slab.stride);
    }
    barrier(preparer);
    multiply_slab<T, Weight>(call, worker, left, slab.stride, rows, scratch);
  }
}

// Calls body(T(), Weight()).
template <class Body>
void with_types(const LinearCall& call, Body body) {
  with_type(call.weight.dtype, [&]<class Weight>(Weight) {
    if (call.x.dtype == DType::float32) return body(float(), Weight());
    body(Weight(), Weight());
  });
}

Plan plan(const LinearCall& call, int) {
  const double weights = double(call.weight.rows) * call.weight.depth;
  Plan result = {weights * (size_of(call.weight.dtype) / 8.0 + call.x.shape[0] / product_rate(call.x.dtype))};
  with_types(call, [&]<class T, class Weight>(T, Weight) {
    using Left = LeftOf<T, Weight>;
    const Slab<Left> slab(call);
    result.own_bytes = scratch_bytes<Scratch<Left>>(call);
    result.shared_bytes = call.x.shape[0] <= private_rows ? 0 : slab.rows * slab.stride * sizeof(Left);
  });
  return result;
}

void run(const LinearCall& call, const Worker& worker) {
  with_types(call, [&]<class T, class Weight>(T, Weight) { linear<T, Weight>(call, worker); });
}

}  // namespace

extern constinit const Kernel<LinearCall> packed_linear = {plan, run};

}  // namespace fastlm::cpu::FASTLM_ISA
