// Lays a block of keys and values out as panels, from wherever their rows lie. A key that no row sees is read
// as zeros, so whatever its memory holds cannot reach a result.
#pragma once

#include "cpu/attention_masks.h"
#include "cpu/squares.h"

namespace fastlm::cpu::FASTLM_ISA {

// Stored is the type of the panels.
template <class Stored>
class BlockPanels {
 public:
  BlockPanels(Arena& arena, const Tensor& k, const Tensor& v, const Tensor& page_table)
      : key_depth(round_up(k.shape[3], depth_step)),
        value_width(round_up(v.shape[3], panel_width)),
        k_(k),
        v_(v),
        page_table_(page_table),
        key_panels_(arena.take<Stored>(block_keys * key_depth)),
        value_panels_(arena.take<Stored>(block_keys * value_width)),
        zeros_(arena.take<float>(max(key_depth, value_width))) {
    if (zeros_) fill_zeros(zeros_, max(key_depth, value_width));
  }

  // Finds the rows of a block. Its panels are laid out when they are first asked for.
  void open(const Task& task, Block block, const KeySet& seen) {
    range_ = seen.panels();
    present_ = min<int64_t>(range_.end, block.keys) - range_.begin;
    // With one tile of rows a panel is read once, and all take turns in one place, which stays in the cache.
    keeps_panels_ = task.rows.size() > tile_rows;
    laid_keys_ = 0;
    laid_columns_ = 0;
    keys_ = rows_;
    values_ = keys_ + range_.size();
    const void** next_keys = values_ + range_.end;
    locate(task, k_, block.first_key, range_, keys_);
    locate(task, v_, block.first_key, range_, values_);
    locate(task, k_, block.first_key + block_keys, {0, block_keys}, next_keys);
    for (int first = range_.begin; first < range_.end; first += panel_width) {
      for (uint32_t hidden = ~seen.panel(first); hidden; hidden &= hidden - 1) {
        const int key = first + __builtin_ctz(hidden);
        keys_[key] = values_[key] = zeros_;
      }
    }
    const int element_bytes = size_of(k_.dtype);
    values_ahead_ = {values_ + range_.begin, unsigned(range_.size()), int(v_.shape[3]) * element_bytes,
                     int(key_depth)};
    keys_ahead_ = {next_keys, block_keys, int(k_.shape[3]) * element_bytes, int(value_width)};
  }

  // The panel of the keys from `key` on, key_depth deep.
  const Stored* key_panel(int key) {
    Stored* panel = key_panels_ + (keeps_panels_ ? key * key_depth : 0);
    const uint32_t bit = 1 << key / panel_width;
    if (!(laid_keys_ & bit)) with_source_type([&]<class T>(T) { lay_keys<T>(key, panel); });
    laid_keys_ |= bit;
    return panel;
  }

  // The panel of the values' columns from `column` on, block_keys deep. They must be asked for in order.
  const Stored* value_panel(int64_t column) {
    Stored* panel = value_panels_ + (keeps_panels_ ? column * block_keys : 0);
    if (column >= laid_columns_) with_source_type([&]<class T>(T) { lay_values<T>(column, panel); });
    laid_columns_ = max(laid_columns_, column + panel_width);
    return panel;
  }

  // For few rows, instead of the panels: fills in the right side of their product with the seen keys.
  void multiply_keys(ProductInPlace<Stored> product) const {
    point(product, keys_, k_);
    with_source_type([&]<class T>(T) { multiply_transposed<T>(product); });
  }

  void multiply_values(ProductInPlace<Stored> product) const {
    point(product, values_, v_);
    with_source_type([&]<class T>(T) { multiply_straight<T>(product); });
  }

  const int64_t key_depth, value_width;

 private:
  // Prefetches a list of rows, from several places in it at once. Asking for a few lines at a time lets them
  // arrive while the core works; many at once would stall it.
  struct RowsAhead {
    const void* const* rows;
    unsigned count;  // a multiple of memory_streams
    int row_bytes;
    int pace;  // one row is asked for whenever this many elements have been read

    unsigned asked = 0;
    int due = 0;

    FASTLM_INLINE void advance(int elements) {
      for (due += elements; due > 0 && asked < count; due -= pace, ++asked) {
        const unsigned row = asked % memory_streams * (count / memory_streams) + asked / memory_streams;
        prefetch_bytes(rows[row], row_bytes);
      }
    }
  };

  template <class Body>
  FASTLM_INLINE void with_source_type(Body body) const {
    with_type(k_.dtype, [&]<class T>(T) {
      if constexpr (std::is_same_v<Operand<T>, LaidAs<Stored>>) body(T());
    });
  }

  void point(ProductInPlace<Stored>& product, const void* const* rows, const Tensor& source) const {
    constexpr int64_t bytes_ahead = 8 << 10;  // enough for memory's delay, and still in the first-level cache
    const int64_t rows_ahead = bytes_ahead / (source.shape[3] * size_of(source.dtype));
    product.sources = rows + range_.begin;
    product.ahead = product.sources + max<int64_t>(16, min<int64_t>(128, rows_ahead));
    product.count = round_up(present_, sources_a_step);
    product.size = source.shape[3];
  }

  // Points rows[key] at the row of `source` for each key of the range, or at zeros beyond the sequence's end.
  void locate(const Task& task, const Tensor& source, int first_key, Range range, const void** rows) const {
    const Tensor& table = page_table_;
    const int end = min<int>(range.end, task.keys - first_key);
    const int page_size = source.shape[2];
    const int64_t row_bytes = source.stride[2] * size_of(source.dtype);
    int key = range.begin;
    int entry = (task.first_key + first_key + key) / page_size;
    for (int slot = (task.first_key + first_key + key) % page_size; key < end; slot = 0, ++entry) {
      const int64_t page = table ? *table.at<const int32_t>(task.sequence, entry) : task.batch;
      const int64_t offset =
          page * source.stride[0] + task.kv_head * source.stride[1] + slot * source.stride[2];
      const char* row = static_cast<const char*>(source.data) + offset * size_of(source.dtype);
      for (const int stop = min(end, key + page_size - slot); key < stop; ++key, row += row_bytes)
        rows[key] = row;
    }
    for (; key < range.end; ++key) rows[key] = zeros_;
  }

  // Laying out keys prefetches their values, and laying out values prefetches the next block's keys.
  template <class T>
  void lay_keys(int key, Stored* panel) {
    RowsAhead ahead = values_ahead_;
    for (int64_t depth = 0; depth < key_depth; depth += depth_step) {
      lay_square<RowsAre::columns, T>({keys_ + key, depth, k_.shape[3]}, panel + depth * panel_width, ahead);
    }
    values_ahead_ = ahead;
  }

  template <class T>
  void lay_values(int64_t column, Stored* panel) {
    RowsAhead ahead = keys_ahead_;
    for (int key = range_.begin; key < range_.end; key += depth_step) {
      lay_square<RowsAre::depths, T>({values_ + key, column, v_.shape[3]}, panel + key * panel_width, ahead);
    }
    keys_ahead_ = ahead;
  }

  const Tensor &k_, &v_, &page_table_;
  Stored* const key_panels_;
  Stored* const value_panels_;
  float* const zeros_;

  Range range_;      // the whole panels of the block that hold its seen keys
  int64_t present_;  // the keys of that range, up to the sequence's end
  bool keeps_panels_;
  uint32_t laid_keys_;  // a bit for each panel
  int64_t laid_columns_;
  // In the order of use: the range's keys, its values, and the next block's keys.
  const void* rows_[3 * block_keys];
  const void **keys_, **values_;  // by a key's place in the block
  RowsAhead values_ahead_, keys_ahead_;
};

}  // namespace fastlm::cpu::FASTLM_ISA
