// The gradients of attention, in memory linear in the length. Bound by arithmetic (attention_gradients.h).
//
// A sequence's tasks add to the gradients of its keys and values in a fixed order, so no bit depends on the
// threads. A bias's gradient takes a second pass, in which each task owns a piece of it.
#include <sched.h>

#include "cpu/attention_gradients.h"

namespace fastlm::cpu::FASTLM_ISA {
namespace {

constexpr int64_t task_height = 256;

// A unit is a sequence's key head, with the tasks that read it as its steps.
class Units {
 public:
  explicit Units(const AttentionBackwardCall& call)
      : schedule(call, Schedule::Cut{task_height, bool(call.grad_bias)}),
        count(schedule.sequences * call.k.shape[1]),
        steps(schedule.head_runs / call.k.shape[1] * schedule.row_runs),
        kv_heads_(call.k.shape[1]) {}

  // From step to step, neither end of the range of blocks rises.
  Task task(int64_t unit, int64_t step) const {
    const int64_t head_runs = schedule.head_runs / kv_heads_;
    return schedule.task(unit / kv_heads_, unit % kv_heads_ * head_runs + step % head_runs, step / head_runs);
  }

  int64_t steps_of(int64_t unit) const {
    return schedule.head_runs / kv_heads_ * schedule.runs_of(unit / kv_heads_);
  }

  // Whether there are too few for each thread to take whole ones.
  bool are_shared(int threads) const { return count < 4 * threads && count % threads; }

  const Schedule schedule;
  const int64_t count;
  const int64_t steps;  // of the longest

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
      for (int64_t step = 0; step < units.steps_of(unit); ++step) take_step(unit, step, sums, nullptr);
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
