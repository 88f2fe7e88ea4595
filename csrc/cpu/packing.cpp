// Moves a weight into panels, codes them, and takes rows back out. A thread owns a run of panels, or of ids.
#include "cpu/squares.h"

namespace fastlm::cpu::FASTLM_ISA {
namespace {

// The row of the weight that a panel's column holds, or -1 for padding.
int64_t weight_row(const PackedWeight& packed, int64_t panel, int column) {
  const int width = packed.gated ? panel_width / 2 : panel_width;
  const int64_t rows = packed.gated ? packed.rows / 2 : packed.rows;
  const int64_t row = panel * width + column % width;
  return row < rows ? row + column / width * rows : -1;
}

// Works a depth_step at a time, so that both sides stay in the cache whether or not the weight is transposed.
template <class T>
void pack_panel(const PackCall& call, int64_t index) {
  const PackedWeight& packed = call.packed;
  T* panel = static_cast<T*>(packed.panels) + index * packed.panel_size();
  const int64_t stride = call.weight.stride[1];
  const void* rows[panel_width];
  bool is_full = true;
  for (int column = 0; column < panel_width; ++column) {
    const int64_t row = weight_row(packed, index, column);
    rows[column] = row < 0 ? nullptr : call.weight.at<const T>(row);
    is_full &= row >= 0;
  }
  for (int64_t first = 0; first < packed.depth; first += depth_step) {
    T* step = panel + first * panel_width;
    if constexpr (!std::is_same_v<T, Float16>) {
      if (is_full && stride == 1) {
        lay_square<RowsAre::columns, T>({rows, first, packed.depth}, step);
        continue;
      }
    }
    const int count = min<int64_t>(depth_step, packed.depth - first);
    fill_zeros(step, depth_step * panel_width);
    for (int column = 0; column < panel_width; ++column) {
      if (!rows[column]) continue;
      const T* from = static_cast<const T*>(rows[column]) + first * stride;
      for (int depth = 0; depth < count; ++depth) step[panel_index<T>(depth, column)] = from[depth * stride];
    }
  }
}

Plan plan(const PackCall& call, int) {
  return {2.0 * call.packed.rows * call.packed.depth};
}

void run(const PackCall& call, const Worker& worker) {
  const Range panels = share(worker, call.packed.panel_count());
  with_type(call.packed.dtype, [&]<class T>(T) {
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) pack_panel<T>(call, panel);
  });
}

Plan plan(const CodeCall& call, int) {
  return {2.0 * call.plain.rows * call.plain.depth};
}

// A depth_step of a panel, as codes and low bytes. The loops are written for the compiler to vectorise.
struct SplitStep {
  static constexpr int size = Decoder::step_size;
  static constexpr uint8_t outlying = 16;  // the code of a high byte that the table lacks
  uint8_t high[size], low[size], codes[size];

  SplitStep(const uint16_t* __restrict from, const uint8_t* table) {
    for (int index = 0; index < size; ++index) {
      high[index] = from[index] >> 8;
      low[index] = from[index];
      codes[index] = outlying;
    }
    for (uint8_t code = 0; code < 16; ++code) {
      const uint8_t byte = table[code];
      for (int index = 0; index < size; ++index) codes[index] = high[index] == byte ? code : codes[index];
    }
  }

  int outliers() const {
    uint16_t count = 0;
    for (int index = 0; index < size; ++index) count += codes[index] == outlying;
    return count;
  }

  // `first` is the step's index in its panel.
  void write(int64_t first, uint8_t* panel, uint32_t*& outlier) const {
    constexpr uint64_t each_byte = 0x0101010101010101;
    static_assert(CodedPlace::run == sizeof each_byte);
    for (int start = 0; start < size; start += CodedPlace::run) {
      const CodedPlace place(first + start);
      const uint64_t run = load_bytes<uint64_t>(codes + start);
      const uint64_t before = place.shift ? load_bytes<uint64_t>(panel + place.code) : 0;
      store_bytes(panel + place.code, before | (run & 15 * each_byte) << place.shift);
      store_bytes(panel + place.low, load_bytes<uint64_t>(low + start));
      for (uint64_t marks = run & outlying * each_byte; marks; marks &= marks - 1) {
        const int index = start + __builtin_ctzll(marks) / 8;
        *outlier++ = (first + index) << 8 | high[index];
      }
    }
  }
};

void run(const CodeCall& call, const Worker& worker) {
  const int64_t size = call.plain.panel_size();
  const Range panels = share(worker, call.plain.panel_count());
  for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
    const uint16_t* from = static_cast<const uint16_t*>(call.plain.panels) + panel * size;
    if (call.counts) {
      call.counts[panel] = 1;
      for (int64_t first = 0; first < size; first += SplitStep::size)
        call.counts[panel] += SplitStep(from + first, call.table).outliers();
      continue;
    }
    uint8_t* to = static_cast<uint8_t*>(call.coded.panels) + panel * call.coded.panel_bytes();
    uint32_t* outlier = call.coded.coding.outliers + call.coded.coding.first_outliers[panel];
    for (int64_t first = 0; first < size; first += SplitStep::size)
      SplitStep(from + first, call.table).write(first, to, outlier);
    *outlier = Coding::end_mark;
  }
}

void decode_row(const PackedWeight& packed, int64_t id, uint8_t* row) {
  const int64_t panel = id / panel_width;
  const uint8_t* from = static_cast<const uint8_t*>(packed.panels) + panel * packed.panel_bytes();
  const uint32_t* outlier = packed.coding.outliers + packed.coding.first_outliers[panel];
  for (int64_t depth = 0; depth < packed.depth; ++depth) {
    const uint32_t index = panel_index<BFloat16>(depth, id % panel_width);
    const CodedPlace place(index);
    while (*outlier >> 8 < index) ++outlier;
    row[2 * depth] = from[place.low];
    row[2 * depth + 1] =
        *outlier >> 8 == index ? *outlier : packed.coding.table[from[place.code] >> place.shift & 15];
  }
}

Plan plan(const PackedRowsCall& call, int) {
  return {10.0 * call.ids.shape[0] * call.packed.depth, call.packed.depth * size_of(call.packed.dtype)};
}

void run(const PackedRowsCall& call, const Worker& worker) {
  const PackedWeight& packed = call.packed;
  const Range indices = share(worker, call.ids.shape[0]);
  with_type(packed.dtype, [&]<class T>(T) {
    T* row = static_cast<T*>(worker.own);
    for (int64_t index = indices.begin; index < indices.end; ++index) {
      const int64_t id = *call.ids.at<const int64_t>(index);
      if (packed.coding.is_used) {
        decode_row(packed, id, static_cast<uint8_t*>(worker.own));
      } else {
        const T* panel = static_cast<const T*>(packed.panels) + id / panel_width * packed.panel_size();
        for (int64_t depth = 0; depth < packed.depth; ++depth)
          row[depth] = panel[panel_index<T>(depth, id % panel_width)];
      }
      if (call.out.dtype == DType::float32) {
        convert_row(call.out.at<float>(index), row, packed.depth);
      } else {
        convert_row(call.out.at<T>(index), row, packed.depth);
      }
    }
  });
}

}  // namespace

extern constinit const Kernel<PackCall> pack_weight = {plan, run};
extern constinit const Kernel<CodeCall> code_weight = {plan, run};
extern constinit const Kernel<PackedRowsCall> packed_rows = {plan, run};

}  // namespace fastlm::cpu::FASTLM_ISA
