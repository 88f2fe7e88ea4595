// The product's inner loops. A patch of the result stays in registers over a run of the depth; each step
// loads one row of the panel and multiplies it by one number from each row on the left. Bound by arithmetic,
// or by memory when there are few rows.
#include "cpu/product_step.h"

#if defined(__AMX_BF16__)
#include "cpu/amx.h"
#endif

namespace fastlm::cpu::FASTLM_ISA {
namespace {

// Where a panel is read from.
enum class Source { cache, memory, coded_memory };

// `rows` rows from `first`, over one run of the depth.
template <int rows, Source source, class Left, class Right>
void multiply_patches(const Product<Left, Right>& product, int first, Range run, Prefetch* kept) {
  constexpr int vectors = patch_vectors(rows);
  constexpr int depths_a_row = 4 / sizeof(Right);
  constexpr int stretch = rows_a_step * depths_a_row;
  const int64_t stride = product.left_stride;
  const int64_t result_stride = product.result_stride;
  const Left* left = product.left + first * stride;
  // Each run is decoded to the same place, which then stays in the first-level cache.
  const int64_t first_depth = product.decoder && !product.rereads_panel ? run.begin : 0;
  const Right* right = product.panel;
  float* result = product.result + first * result_stride;
  constexpr bool streams = source != Source::cache;
  Prefetch prefetch = streams ? *kept : Prefetch({.passes = 1});  // a copy, which stays in registers
  for (int column = 0; column < panel_width; column += vectors * lanes) {
    Floats sums[rows][vectors] = {};
    // A panel in the cache needs no whole steps, so its padding is left out.
    const int64_t steps_end = streams ? run.end : run.end / stretch * stretch;
    for (int64_t start = run.begin; start < steps_end; start += stretch) {
      if (streams && column == 0) prefetch.before_step();
      const Right* step = right + (start - first_depth) * panel_width;
      if constexpr (source == Source::coded_memory) {
        if (column == 0) product.decoder->step(const_cast<Right*>(step));
      }
#pragma GCC unroll 2
      for (int offset = 0; offset < stretch; offset += depths_a_row) {
        if (streams && column == 0) prefetch.before_row();
        accumulate(sums, left + start + offset, stride, step + offset * panel_width, column);
      }
    }
    for (int64_t depth = steps_end; depth < run.end; depth += depths_a_row)
      accumulate(sums, left + depth, stride, right + (depth - first_depth) * panel_width, column);
#pragma GCC unroll 8
    for (int row = 0; row < rows; ++row) {
#pragma GCC unroll 8
      for (int vector = 0; vector < vectors; ++vector) {
        float* to = result + row * result_stride + column + vector * lanes;
        store(to, run.begin == 0 && !product.adds ? sums[row][vector] : load(to) + sums[row][vector]);
      }
    }
  }
  if (streams) *kept = prefetch;
}

template <class Left, class Right>
void multiply_in_registers(const Product<Left, Right>& product, Prefetch* prefetch) {
  for (int64_t start = 0; start < product.depth; start += run_depth) {
    const Range run = {start, min(start + run_depth, product.depth)};
    for (int first = 0; first < product.rows;) {
      // The last two patches share their rows evenly, since a very short patch wastes its loads.
      const int remaining = product.rows - first;
      const int rows = remaining <= patch_rows ? remaining : min(patch_rows, (remaining + 1) / 2);
      with_rows(rows, [&]<int count>() FASTLM_LAMBDA {
        if constexpr (std::is_same_v<Right, BFloat16>) {
          if (product.decoder && first == 0)
            return multiply_patches<count, Source::coded_memory>(product, first, run, prefetch);
        }
        if (prefetch) return multiply_patches<count, Source::memory>(product, first, run, prefetch);
        multiply_patches<count, Source::cache>(product, first, run, nullptr);
      });
      first += rows;
    }
  }
}

}  // namespace

template <class Left>
Multiplier<Left>::Multiplier([[maybe_unused]] int64_t rows) {
#if defined(__AMX_BF16__)
  if (uses_amx<Left>) tiles::configure(rows);
#endif
}

template <class Left>
Multiplier<Left>::~Multiplier() {
#if defined(__AMX_BF16__)
  if (uses_amx<Left>) tiles::release();
#endif
}

template <class Left>
int64_t Multiplier<Left>::passes(int64_t rows) {
  return divide_up(rows, uses_amx<Left> ? tile_rows : patch_rows);
}

template <class Left>
template <class Right>
void Multiplier<Left>::operator()(const Product<Left, Right>& product, Prefetch* prefetch) const {
#if defined(__AMX_BF16__)
  if constexpr (uses_amx<Left>) {
    if constexpr (std::is_same_v<Right, BFloat16>) {
      if (product.decoder) product.decoder->all(const_cast<Right*>(product.panel), product.depth);
    }
    if (product.rows > tiles::height) return tiles::multiply<true>(product, prefetch);
    return tiles::multiply<false>(product, prefetch);
  }
#endif
  if constexpr (!uses_amx<Left>) multiply_in_registers(product, prefetch);
}

template class Multiplier<float>;
template void Multiplier<float>::operator()(const Product<float, float>&, Prefetch*) const;
template void Multiplier<float>::operator()(const Product<float, BFloat16>&, Prefetch*) const;
template void Multiplier<float>::operator()(const Product<float, Float16>&, Prefetch*) const;
#if defined(__AVX512BF16__)
template class Multiplier<BFloat16>;
template void Multiplier<BFloat16>::operator()(const Product<BFloat16, BFloat16>&, Prefetch*) const;
#endif
#if defined(__AMX_BF16__)
template class Multiplier<Triple>;
template void Multiplier<Triple>::operator()(const Product<Triple, Triple>&, Prefetch*) const;
template void Multiplier<Triple>::operator()(const Product<Triple, BFloat16>&, Prefetch*) const;
#endif

}  // namespace fastlm::cpu::FASTLM_ISA
