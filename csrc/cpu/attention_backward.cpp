// The gradients of attention, from five products for each tile, in memory linear in the length.
//
// A task (attention_tasks.h) walks its blocks of keys and recomputes their weights. It owns its queries'
// gradient. The gradients of the keys and values are summed transposed, so that weights enter those products
// as they lie, and a sequence's tasks add to them in a fixed order: no bit depends on the threads. A bias's
// gradient takes a second pass, in which each task owns a piece of it. Bound by arithmetic.
#include <sched.h>

#include "cpu/attention_scores.h"

namespace fastlm::cpu::FASTLM_ISA {
namespace {

constexpr int64_t task_height = 256;
constexpr int block_panels = block_keys / panel_width;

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

// A unit is a sequence's key head, with the tasks that read it as its steps.
class Units {
 public:
  explicit Units(const AttentionBackwardCall& call)
      : schedule(call, Schedule::Cut{task_height, bool(call.grad_bias)}),
        count(schedule.sequences * call.k.shape[1]),
        steps(schedule.tasks / count),
        kv_heads_(call.k.shape[1]) {}

  // From step to step, neither end of the range of blocks rises.
  Task task(int64_t unit, int64_t step) const {
    const int64_t head_runs = schedule.head_runs / kv_heads_;
    return schedule.task(unit / kv_heads_, unit % kv_heads_ * head_runs + step % head_runs, step / head_runs);
  }

  // Whether there are too few for each thread to take whole ones.
  bool are_shared(int threads) const { return count < 4 * threads && count % threads; }

  const Schedule schedule;
  const int64_t count, steps;

 private:
  const int64_t kv_heads_;
};

struct SharedScratch {
  int64_t floats_a_unit;
  float* sums;
  int32_t* progress;  // for each step of each unit, the first block that it has not yet added to

  SharedScratch(Arena& arena, const AttentionBackwardCall& call, const Units& units, int threads)
      : floats_a_unit(KeySums(call).floats_for(call.options.max_keys)),
        sums(arena.take<float>(min<int64_t>(units.count, 4 * threads) * floats_a_unit)),
        progress(arena.take<int32_t>(min<int64_t>(units.count, 4 * threads) * units.steps)) {}
};

template <class T>
void write_panel(const float* sums, const Tensor& to, const Task& task, int64_t key, float scale) {
  const int keys = min<int64_t>(panel_width, task.keys - key);
  for (int64_t start = 0; start < to.shape[3]; start += square_side) {
    const void* rows[square_side];
    for (int row = 0; row < square_side; ++row) rows[row] = sums + (start + row) * panel_width;
    alignas(cache_line) float turned[square_size];
    lay_square<RowsAre::columns, float>({rows, 0, panel_width}, turned);
    for (int row = 0; row < keys; ++row) {
      T* out = to.at<T>(task.batch, task.kv_head, task.first_key + key + row) + start;
      for_vectors(min<int64_t>(square_side, to.shape[3] - start),
                  [&](int64_t column, auto extent) FASTLM_LAMBDA {
                    store(out + column, load(turned + row * square_side + column) * scale, extent);
                  });
    }
  }
}

// Calls body(key) for this worker's share of the panels of a task's sequence.
template <class Body>
void for_panels(const Worker& worker, const Task& task, Body body) {
  const Range panels = share(worker, divide_up(task.keys, panel_width));
  for (int64_t panel = panels.begin; panel < panels.end; ++panel) body(panel * panel_width);
}

template <class Stored>
void differentiate_inputs(const AttentionBackwardCall& call, const Units& units, const Worker& worker,
                          Gradients<Stored>& gradients, const Multiplier<Stored>& multiply) {
  Arena arena(worker.shared);
  const SharedScratch scratch(arena, call, units, worker.count);
  const auto sums_in = [&](int64_t slot) {
    return KeySums(call, scratch.sums + slot * scratch.floats_a_unit);
  };
  const auto clear = [&](const Worker& team, int64_t unit, const KeySums& sums) {
    for_panels(team, units.task(unit, 0),
               [&](int64_t key) { fill_zeros(sums.of_keys(key), sums.floats_for(1)); });
  };
  const auto write = [&](const Worker& team, int64_t unit, const KeySums& sums) {
    const Task task = units.task(unit, 0);
    with_type(call.q.dtype, [&]<class T>(T) {
      for_panels(team, task, [&](int64_t key) {
        write_panel<T>(sums.of_keys(key), call.grad_k, task, key, call.options.scale);
        write_panel<T>(sums.of_values(key), call.grad_v, task, key, 1);
      });
    });
  };
  // Threads that share a unit pass `progress`, and add to a block only after the step before has.
  const auto take_step = [&](int64_t unit, int64_t step, const KeySums& sums, int32_t* progress) {
    const Task task = units.task(unit, step);
    if (task.rows.empty()) return;
    const Range blocks = units.schedule.task_blocks(task);
    const Range before =
        progress && step ? units.schedule.task_blocks(units.task(unit, step - 1)) : Range{0, 0};
    gradients.start(task, false);
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const bool seen = gradients.walk(multiply, block);
      if (block >= before.begin && block < before.end) {
        while (__atomic_load_n(progress - 1, __ATOMIC_ACQUIRE) <= block) sched_yield();
      }
      if (seen) gradients.add_to(multiply, sums);
      if (progress) __atomic_store_n(progress, block + 1, __ATOMIC_RELEASE);
    }
    gradients.finish();
  };

  if (!units.are_shared(worker.count)) {
    const Worker alone = {0, 1};
    const KeySums sums = sums_in(worker.index);
    return for_tasks(worker, units.count, [&](int64_t unit) {
      clear(alone, unit, sums);
      for (int64_t step = 0; step < units.steps; ++step) take_step(unit, step, sums, nullptr);
      write(alone, unit, sums);
    });
  }
  if (worker.index == 0) fill_zeros(scratch.progress, units.count * units.steps);
  for (int64_t unit = 0; unit < units.count; ++unit) clear(worker, unit, sums_in(unit));
  barrier(worker);
  for_tasks(worker, units.count * units.steps, [&](int64_t index) {
    const int64_t unit = index % units.count, step = index / units.count;
    take_step(unit, step, sums_in(unit), scratch.progress + unit * units.steps + step);
  });
  barrier(worker);
  for (int64_t unit = 0; unit < units.count; ++unit) write(worker, unit, sums_in(unit));
}

// Writes sums[rows][block_keys], first added up along whichever of the two the bias broadcasts.
void write_bias(const Tensor& grad, const Task& task, int64_t first_key, float* sums, int64_t most_rows) {
  const bool one_row = grad.shape[2] == 1, one_key = grad.shape[3] == 1;
  for (int64_t row = 1; one_row && row < most_rows; ++row) {
    for (int key = 0; key < block_keys; key += lanes)
      store(sums + key, load(sums + key) + load(sums + row * block_keys + key));
  }
  with_type(grad.dtype, [&]<class T>(T) {
    for (int64_t row = 0; row < (one_row ? 1 : task.rows.size()); ++row) {
      float* values = sums + row * block_keys;
      if (one_key)
        values[0] = row_sum(block_keys, [=](int64_t key, auto) FASTLM_LAMBDA { return load(values + key); });
      convert_row(grad.at<T>(task.batch, task.first_head, task.rows.begin + row) + first_key, values,
                  min<int64_t>(block_keys, grad.shape[3] - first_key));
    }
  });
}

// The scores are a grid of sequences, heads, runs of rows and blocks. Along each of the four, the bias either
// has a piece for every index, or one that adds them all up.
template <class Stored>
void differentiate_bias(const AttentionBackwardCall& call, const Schedule& schedule, const Worker& worker,
                        Gradients<Stored>& gradients, const Multiplier<Stored>& multiply, float* sums) {
  const int64_t grid[4] = {schedule.sequences, schedule.head_runs, schedule.row_runs,
                           max<int64_t>(1, schedule.blocks)};
  int64_t pieces = 1;
  for (int axis = 0; axis < 4; ++axis) pieces *= call.grad_bias.shape[axis] == 1 ? 1 : grid[axis];
  const int64_t repeats = grid[0] * grid[1] * grid[2] * grid[3] / pieces;
  for_tasks(worker, pieces, [&](int64_t piece) {
    fill_zeros(sums, schedule.most_rows * block_keys);
    for (int64_t repeat = repeats - 1; repeat >= 0; --repeat) {
      int64_t place[4], rest[2] = {piece, repeat};
      for (int axis = 3; axis >= 0; --axis) {
        int64_t& counter = rest[call.grad_bias.shape[axis] == 1];
        place[axis] = counter % grid[axis];
        counter /= grid[axis];
      }
      const Task task = schedule.task(place[0], place[1], place[2]);
      const Range blocks = schedule.task_blocks(task);
      if (place[3] >= blocks.begin && place[3] < blocks.end) {
        gradients.start(task, true);
        gradients.walk_for_bias(multiply, place[3], sums);
      }
      if (repeat == 0) write_bias(call.grad_bias, task, place[3] * block_keys, sums, schedule.most_rows);
    }
  });
}

template <class Stored>
struct OwnScratch {
  Gradients<Stored> gradients;
  float* bias_sums;

  OwnScratch(Arena& arena, const AttentionBackwardCall& call, int64_t most_rows)
      : gradients(arena, call, most_rows),
        bias_sums(arena.take<float>(call.grad_bias ? most_rows * block_keys : 0)) {}
};

Plan plan(const AttentionBackwardCall& call, int threads) {
  const Units units(call);
  Plan result = {3 * attention_cycles(call, units.schedule)};
  with_stored_type(call, [&]<class Stored>(Stored) {
    result.own_bytes = scratch_bytes<OwnScratch<Stored>>(call, units.schedule.most_rows);
  });
  result.shared_bytes = scratch_bytes<SharedScratch>(call, units, threads);
  return result;
}

void run(const AttentionBackwardCall& call, const Worker& worker) {
  const FlushSubnormals flush;
  const Units units(call);
  with_stored_type(call, [&]<class Stored>(Stored) {
    Arena arena(worker.own);
    OwnScratch<Stored> own(arena, call, units.schedule.most_rows);
    const Multiplier<Stored> multiply(tile_rows);
    differentiate_inputs(call, units, worker, own.gradients, multiply);
    if (call.grad_bias)
      differentiate_bias(call, units.schedule, worker, own.gradients, multiply, own.bias_sums);
  });
}

}  // namespace

extern constinit const Kernel<AttentionBackwardCall> attention_backward = {plan, run};

}  // namespace fastlm::cpu::FASTLM_ISA
