// The product on AMX, whose registers each hold 16 rows of 64 bytes. Registers 0 to 3 hold a 2 x 2 patch of
// sums, 4 and 5 the upper and lower rows of the left side, and 6 and 7 the two halves of a panel.
#pragma once

#include "cpu/amx_instructions.h"
#include "cpu/product.h"

namespace fastlm::cpu::FASTLM_ISA::tiles {

inline constexpr int height = 16;

inline void configure(int64_t rows) {
  struct alignas(cache_line) {
    uint8_t palette = 1;
    uint8_t reserved[15] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  } configuration;
  for (int tile = 0; tile < 8; ++tile) {
    configuration.row_bytes[tile] = cache_line;
    configuration.rows[tile] = tile < 6 ? min<int64_t>(rows, height) : height;
  }
  load_configuration(configuration);
}

template <int sums>
FASTLM_INLINE void accumulate() {
  add_product<sums, 4 + sums / 2, 6 + sums % 2>();
}

inline constexpr int loaded = -1;

// One depth_step of both sides.
struct Step {
  const char* left;
  int64_t left_bytes;
  const char* right;
  bool keeps_right;
};

// Adds one piece of the left side times one piece of the right. A BFloat16 has one piece.
template <bool tall, int left_piece, int right_piece>
FASTLM_INLINE void add_term(const Step& step) {
  const char* left = step.left + max(left_piece, 0) * cache_line;
  const char* right = step.right + max(right_piece, 0) * height * panel_row_bytes;
  if (left_piece != loaded) load<4>(left, step.left_bytes);
  if (right_piece != loaded) load<6>(right, panel_row_bytes, step.keeps_right);
  accumulate<0>();
  if (right_piece != loaded) load<7>(right + cache_line, panel_row_bytes, step.keeps_right);
  accumulate<1>();
  if (!tall) return;
  if (left_piece != loaded) load<5>(left + height * step.left_bytes, step.left_bytes);
  accumulate<2>();
  accumulate<3>();
}

template <bool tall, class Left, class Right>
void multiply(const Product<Left, Right> product, Prefetch* prefetch) {
  const int64_t result_bytes = product.result_stride * sizeof(float);
  const auto for_sums = [&](auto visit) FASTLM_LAMBDA {
    float* lower = product.result + height * product.result_stride;
    visit.template operator()<0>(product.result);
    visit.template operator()<1>(product.result + lanes);
    if (tall) visit.template operator()<2>(lower);
    if (tall) visit.template operator()<3>(lower + lanes);
  };
  for_sums([&]<int tile>(float* sums)
               FASTLM_LAMBDA { product.adds ? load<tile>(sums, result_bytes, true) : zero<tile>(); });
  for (int64_t depth = 0; depth < product.depth; depth += depth_step) {
    if (prefetch) prefetch->before_step();
    const Step step = {
        reinterpret_cast<const char*>(product.left + depth), product.left_stride * int64_t{sizeof(Left)},
        reinterpret_cast<const char*>(product.panel + depth * panel_width), product.rereads_panel};
    // Each term reuses a side of the one before. The three left out are below float32's last place.
    add_term<tall, 0, 0>(step);
    if constexpr (std::is_same_v<Left, Triple>) {
      add_term<tall, 2, loaded>(step);
      add_term<tall, 1, loaded>(step);
    }
    if constexpr (std::is_same_v<Right, Triple>) {
      add_term<tall, loaded, 1>(step);
      add_term<tall, 0, loaded>(step);
      add_term<tall, loaded, 2>(step);
    }
  }
  for_sums([&]<int tile>(float* sums) FASTLM_LAMBDA { store<tile>(sums, result_bytes); });
}

}  // namespace fastlm::cpu::FASTLM_ISA::tiles
