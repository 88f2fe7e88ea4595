// One thread's part of attention's backward pass: five products for each tile of a task (attention_tasks.h).
//
// A task walks its blocks of keys and recomputes their weights. It owns its queries' gradient. The gradients
// of the keys and values are summed transposed, so that weights enter those products as they lie.
#pragma once

#include "cpu/attention_scores.h"

namespace fastlm::cpu::FASTLM_ISA {

inline constexpr int block_panels = block_keys / panel_width;

// The gradients of one head's keys and values: for each panel of keys, [key size + value size][panel_width].
struct KeySums {
  float* sums;
  int64_t key_depth, value_depth;

  explicit KeySums(const AttentionCall& call, float* sums = nullptr)
      : sums(sums),
        key_depth(round_up(call.k.shape[3], tile_rows)),
        value_depth(round_up(call.v.shape[3], tile_rows)) {}

  int64_t floats_for(int64_t keys) const { return round_up(keys, panel_width) * (key_depth + value_depth); }
  float* of_keys(int64_t key) const { return sums + floats_for(key); }
  float* of_values(int64_t key) const { return of_keys(key) + key_depth * panel_width; }
};

// Rows of q or of the output's gradient, transposed: the left side of a product over a task's rows.
template <class Stored>
struct Columns {
  int64_t size, stride;
  Stored* data;

  Columns(Arena& arena, int64_t size, int64_t most_rows)
      : size(size),
        stride(spread_stride<Stored>(most_rows)),
        data(arena.take<Stored>(round_up(size, tile_rows) * stride)) {}

  template <class T>
  void lay(const void* const* tile, int64_t first_row) const {
    for (int64_t start = 0; start < size; start += square_side)
      lay_left_square<T>({tile, start, size}, data + start * stride + first_row, stride);
  }

  void add_product(const Multiplier<Stored>& multiply, Range rows, const Stored* panel, float* sums) const {
    for (int64_t start = 0; start < size; start += tile_rows) {
      multiply(Product<Stored, Stored>{.left = data + start * stride + rows.begin,
                                       .left_stride = stride,
                                       .panel = panel + rows.begin * panel_width,
                                       .result = sums + start * panel_width,
                                       .result_stride = panel_width,
                                       .rows = int(min<int64_t>(tile_rows, size - start)),
                                       .depth = rows.size(),
                                       .adds = true,
                                       .rereads_panel = true});
    }
  }
};

// One thread's work on one task at a time.
template <class Stored>
class Gradients {
 public:
  Gradients(Arena& arena, const AttentionBackwardCall& call, int64_t most_rows)
      : call_(call),
        options_(call.options),
        most_rows_(most_rows),
        scorer_(arena, call, most_rows),
        swapped_(arena, call.v, call.k, call.options.page_table),
        terms_(arena.take<RowTerms>(most_rows)),
        grad_stride_(spread_stride<Stored>(swapped_.key_depth)),
        grad_out_(arena.take<Stored>(most_rows * grad_stride_)),
        query_columns_(arena, call.q.shape[3], most_rows),
        grad_columns_(arena, call.v.shape[3], most_rows),
        weight_panels_(arena.take<Stored>(most_rows * block_keys)),
        grad_panels_(arena.take<Stored>(most_rows * block_keys)),
        query_sums_(arena.take<float>(most_rows * swapped_.value_width)),
        slopes_(options_.softcap ? arena.take<float>(tile_rows * block_keys) : nullptr),
        keeps_(options_.dropout_p ? arena.take<float>(tile_rows * block_keys) : nullptr),
        zeros_(arena.take<float>(max(swapped_.key_depth, swapped_.value_width))) {
    if (zeros_) fill_zeros(zeros_, max(swapped_.key_depth, swapped_.value_width));
  }

  void start(const Task& task, bool for_bias) {
    scorer_.start(task);
    with_type(call_.q.dtype, [&]<class T>(T) {
      for (int64_t first = 0; first < task.rows.size(); first += tile_rows) start_tile<T>(first, for_bias);
    });
    if (for_bias) return;
    for (int64_t column = 0; column < swapped_.value_width; column += panel_width)
      fill_zeros(query_sum(0, column), task.rows.size() * panel_width);
  }

  // Adds a block to the queries' gradient, and keeps what `add_to` needs. False if no row sees it.
  bool walk(const Multiplier<Stored>& multiply, int64_t block) {
    if (!open(block)) return false;
    for (Range& rows : filled_) rows = {0, 0};
    scorer_.for_tiles([&](const Tile tile) {
      for_squares(multiply, tile, [&](int key) { keep_square(tile, key); });
      for (int64_t column = 0; column < swapped_.value_width; column += panel_width) {
        multiply(
            Product<Stored, Stored>{.left = scorer_.weights + tile.keys.begin,
                                    .left_stride = scorer_.weight_stride,
                                    .panel = swapped_.value_panel(column) + tile.keys.begin * panel_width,
                                    .result = query_sum(tile.first, column),
                                    .result_stride = panel_width,
                                    .rows = tile.rows,
                                    .depth = scorer_.present_keys(tile),
                                    .adds = true});
      }
    });
    return true;
  }

  void add_to(const Multiplier<Stored>& multiply, const KeySums& sums) const {
    for (int key = 0; key < block_keys; key += panel_width) {
      const Range filled = filled_[key / panel_width];
      const Range rows = {filled.begin, min(filled.end, scorer_.task.rows.size())};
      if (rows.empty()) continue;
      const int64_t place = scorer_.block.first_key + key;
      query_columns_.add_product(multiply, rows, grad_panels_ + key * most_rows_, sums.of_keys(place));
      grad_columns_.add_product(multiply, rows, weight_panels_ + key * most_rows_, sums.of_values(place));
    }
  }

  // Adds the gradient of a block's scores to sums[rows][block_keys].
  void walk_for_bias(const Multiplier<Stored>& multiply, int64_t block, float* sums) {
    if (!open(block)) return;
    scorer_.for_tiles([&](const Tile tile) {
      for_squares(multiply, tile, [&](int key) {
        for (int index = 0; index < tile.rows * panel_width; index += lanes) {
          float* to = sums + (tile.first + index / panel_width) * block_keys + key + index % panel_width;
          store(to, load(to) + load(grads_ + index));
        }
      });
    });
  }

  void finish() const {
    with_type(call_.q.dtype, [&]<class T>(T) {
      for (int64_t index = 0; index < scorer_.task.rows.size(); ++index) {
        T* grad = scorer_.template row_of<T>(call_.grad_q, index);
        const bool blind = terms_[index].share == 0;
        for_vectors(call_.q.shape[3], [&](int64_t start, auto extent) FASTLM_LAMBDA {
          const float* sum = query_sum(index, start / panel_width * panel_width) + start % panel_width;
          store(grad + start, blind ? Floats{} : load(sum) * options_.scale, extent);
        });
      }
    });
  }

 private:
  struct RowTerms {
    float largest, share;  // the forward pass's statistics
    float delta;
  };

  float* query_sum(int64_t row, int64_t column) const {
    return query_sums_ + column * most_rows_ + row * panel_width;
  }

  // A row without weights is read as zeros, so that NaN in padding stays out of the keys' gradients.
  template <class T>
  void start_tile(int64_t first, bool for_bias) {
    const int64_t size = call_.v.shape[3];
    const int64_t rows = scorer_.task.rows.size();
    const auto row_of = [&](const Tensor& tensor, int64_t index) {
      return scorer_.template row_of<const T>(tensor, index);
    };
    const void* queries[tile_rows];
    const void* grads[tile_rows];
    for (int64_t index = first; index < first + tile_rows; ++index) {
      queries[index - first] = grads[index - first] = zeros_;
      if (index >= rows) continue;
      if (index + tile_rows < rows) {
        prefetch_bytes(row_of(call_.out, index + tile_rows), size * sizeof(T));
        prefetch_bytes(row_of(call_.grad_out, index + tile_rows), size * sizeof(T));
      }
      const float* stats = scorer_.template row_of<const float>(call_.stats, index);
      const bool blind = stats[1] == 0;
      const T* out = row_of(call_.out, index);
      const T* grad = blind ? reinterpret_cast<const T*>(zeros_) : row_of(call_.grad_out, index);
      float delta = row_sum(size, [=](int64_t start, auto extent) FASTLM_LAMBDA {
        return load(out + start, extent) * load(grad + start, extent);
      });
      if (call_.grad_lse) delta -= *scorer_.template row_of<const float>(call_.grad_lse, index);
      if (!for_bias) *scorer_.template row_of<float>(call_.delta, index) = delta;
      terms_[index] = {stats[0], stats[1], blind ? 0 : delta};
      lay_row<Stored>(grad_out_ + index * grad_stride_, grad, size);
      grads[index - first] = grad;
      if (blind) {
        scorer_.clear_query(index);
      } else {
        queries[index - first] = row_of(call_.q, index);
      }
    }
    if (for_bias) return;
    query_columns_.template lay<T>(queries, first);
    grad_columns_.template lay<T>(grads, first);
  }

  bool open(int64_t block) {
    if (!scorer_.open(block)) return false;
    swapped_.open(scorer_.task, scorer_.block, scorer_.seen);
    return true;
  }

  // For each panel of a tile's keys, fills in `weights_` and `grads_` and then calls use(key).
  template <class Use>
  FASTLM_INLINE void for_squares(const Multiplier<Stored>& multiply, const Tile tile, Use use) {
    scorer_.score(multiply, tile, slopes_);
    for (int index = 0; keeps_ && index < tile.rows; ++index)
      scorer_.dropout_factors(tile, index, keeps_ + index * block_keys);
    for (int key = tile.keys.begin; key < tile.keys.end; key += panel_width) {
      multiply(Product<Stored, Stored>{.left = grad_out_ + tile.first * grad_stride_,
                                       .left_stride = grad_stride_,
                                       .panel = swapped_.key_panel(key),
                                       .result = grads_,
                                       .result_stride = panel_width,
                                       .rows = tile.rows,
                                       .depth = call_.v.shape[3]});
      keeps_ ? differentiate<true>(tile, key) : differentiate<false>(tile, key);
      use(key);
    }
  }

  // Turns the weights' gradients into the scores'.
  template <bool drops>
  void differentiate(const Tile tile, int key) {
    const float factor = scorer_.factor;
    for (int index = 0; index < tile.rows; ++index) {
      const RowTerms terms = terms_[tile.first + index];
      const float* scores = scorer_.row_scores(index) + key;
#pragma GCC unroll 2
      for (int column = 0; column < panel_width; column += lanes) {
        const Floats weight =
            exp2<Scorer<Stored>::coarse>((load(scores + column) - terms.largest) * factor) * terms.share;
        const Floats keep = drops ? load(keeps_ + index * block_keys + key + column) : splat(1);
        const int place = index * panel_width + column;
        store(weights_ + place, weight * keep);
        store(grads_ + place, weight * (load(grads_ + place) * keep - terms.delta));
      }
    }
  }

  // Lays the square out for the three products that read it.
  void keep_square(const Tile tile, int key) {
    for (int index = 0; index < tile.rows; ++index) {
      float* grads = grads_ + index * panel_width;
      for (int column = 0; slopes_ && column < panel_width; column += lanes)
        store(grads + column, load(grads + column) * load(slopes_ + index * block_keys + key + column));
      lay_row<Stored>(scorer_.row_weights(index) + key, grads, panel_width);
    }
    Range& filled = filled_[key / panel_width];
    if (filled.empty()) filled = {tile.first, tile.first};
    const auto keep = [&](float* square, Stored* panels) FASTLM_LAMBDA {
      Stored* panel = panels + key * most_rows_;
      fill_zeros(square + tile.rows * panel_width, (tile_rows - tile.rows) * panel_width);
      fill_zeros(panel + filled.end * panel_width, (tile.first - filled.end) * panel_width);
      store_step(panel + tile.first * panel_width, square);
    };
    keep(weights_, weight_panels_);
    keep(grads_, grad_panels_);
    filled.end = tile.first + tile_rows;
  }

  const AttentionBackwardCall& call_;
  const AttentionOptions& options_;
  const int64_t most_rows_;
  Scorer<Stored> scorer_;
  BlockPanels<Stored> swapped_;  // the values laid out as keys are, and the keys as values
  RowTerms* const terms_;
  const int64_t grad_stride_;
  Stored* const grad_out_;
  const Columns<Stored> query_columns_, grad_columns_;
  // The block's weights and its scores' gradients, as panels whose depth is the task's rows.
  Stored *const weight_panels_, *const grad_panels_;
  float* const query_sums_;
  float *const slopes_, *const keeps_;  // of a tile: the softcap's derivative, and dropout's factors
  float* const zeros_;
  Range filled_[block_panels];  // the rows that each panel holds
  alignas(cache_line) float weights_[square_size];
  alignas(cache_line) float grads_[square_size];
};

}  // namespace fastlm::cpu::FASTLM_ISA
