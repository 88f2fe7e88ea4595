// Copies a tensor whose elements are adjacent along another dimension than the last into one with contiguous
// rows. A thread owns a run of blocks, and turns each a square of vectors at a time. Bound by memory.
#include "cpu/elements.h"

namespace fastlm::cpu::FASTLM_ISA {
namespace {

constexpr int64_t block_side = 128;
// With a side shorter than this, a square would be nearly all padding.
constexpr int64_t shortest_side = 4;

// `from` lies by columns if its step is 1, and `to` by rows. Bits is an unsigned integer as wide as an
// element.
template <class Bits>
struct Block {
  const Bits* from;
  Bits* to;
  int64_t from_step, from_stride, to_stride;
  int64_t rows, columns;

  void copy() const {
    const auto move = [*this](int64_t row, int64_t column) FASTLM_LAMBDA {
      to[row * to_stride + column] = from[column * from_stride + row * from_step];
    };
    if (columns < shortest_side) {
      for (int64_t column = 0; column < columns; ++column) {
        for (int64_t row = 0; row < rows; ++row) move(row, column);
      }
    } else if (rows < shortest_side || from_step != 1) {
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t column = 0; column < columns; ++column) move(row, column);
      }
    } else {
      for (int64_t row = 0; row < rows; row += lanes) {
        for (int64_t column = 0; column < columns; column += lanes) {
          const bool is_whole = row + lanes <= rows && column + lanes <= columns;
          is_whole ? turn<true>(row, column) : turn<false>(row, column);
        }
      }
    }
  }

  template <bool is_whole>
  FASTLM_INLINE void turn(int64_t row, int64_t column) const {
    using Stored = std::conditional_t<sizeof(Bits) == 4, Words, Shorts>;
    const int height = is_whole ? lanes : min<int64_t>(lanes, rows - row);
    const int width = is_whole ? lanes : min<int64_t>(lanes, columns - column);
    Words words[lanes];
#pragma GCC unroll 16
    for (int lane = 0; lane < lanes; ++lane) {
      const Bits* line = from + (column + min(lane, width - 1)) * from_stride + row;
      prefetch(line + cache_line / sizeof(Bits));
      const Stored stored =
          is_whole ? load_bytes<Stored>(line) : load_first_bytes<Stored>(line, height * sizeof(Bits));
      if constexpr (sizeof(Bits) == 4) {
        words[lane] = stored;
      } else {
        words[lane] = extend(stored);
      }
    }
    transpose(words);
#pragma GCC unroll 16
    for (int lane = 0; lane < height; ++lane) {
      Bits* line = to + (row + lane) * to_stride + column;
      const Stored stored = __builtin_convertvector(words[lane], Stored);
      is_whole ? store_bytes(line, stored) : store_first_bytes(line, stored, width * sizeof(Bits));
    }
  }
};

template <class Bits>
void copy_blocks(const TransposeCall& call, const Worker& worker) {
  const auto [batch, matrices, rows, columns] = call.x.shape;
  // A block that is short on one side is longer on the other.
  const int64_t height = round_up(block_side * block_side / min(columns, block_side), lanes);
  const int64_t width = round_up(block_side * block_side / min(rows, block_side), lanes);
  const int64_t down = divide_up(rows, height);
  const int64_t across = divide_up(columns, width);
  const Range blocks = share(worker, batch * matrices * down * across);
  for (int64_t index = blocks.begin; index < blocks.end; ++index) {
    const int64_t matrix = index / (down * across);
    const int64_t row = index / across % down * height;
    const int64_t column = index % across * width;
    const Block<Bits> block = {
        call.x.at<const Bits>(matrix / matrices, matrix % matrices, row) + column * call.x.stride[3],
        call.out.at<Bits>(matrix / matrices, matrix % matrices, row) + column,
        call.x.stride[2],
        call.x.stride[3],
        call.out.stride[2],
        min(height, rows - row),
        min(width, columns - column)};
    block.copy();
  }
}

Plan plan(const TransposeCall& call, int) {
  const auto [batch, matrices, rows, columns] = call.x.shape;
  return {8.0 / lanes * batch * matrices * rows * columns};
}

void run(const TransposeCall& call, const Worker& worker) {
  size_of(call.x.dtype) == 4 ? copy_blocks<uint32_t>(call, worker) : copy_blocks<uint16_t>(call, worker);
}

}  // namespace

extern constinit const Kernel<TransposeCall> transposed_copy = {plan, run};

}  // namespace fastlm::cpu::FASTLM_ISA
