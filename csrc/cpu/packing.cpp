// Moves a weight into panels, codes them, and takes rows back out. A thread owns a run of panels, or of ids.
#include "cpu/product.h"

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
  for (int64_t first = 0; first < packed.depth; first += depth_step) {
    T* step = panel + first * panel_width;
    const int count = min<int64_t>(depth_step, packed.depth - first);
    fill_zeros(step, depth_step * panel_width);
    for (int column = 0; column < panel_width; ++column) {
      const int64_t row = weight_row(packed, index, column);
      if (row < 0) continue;
      const T* from = call.weight.at<const T>(row, first);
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

void run(const CodeCall& call, const Worker& worker) {
  constexpr uint8_t outlying = 16;
  uint8_t codes[256];
  __builtin_memset(codes, outlying, sizeof codes);
  for (int code = 0; code < 16; ++code) codes[call.table[code]] = code;
  const int64_t size = call.plain.panel_size();
  const Range panels = share(worker, call.plain.panel_count());
  for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
    const uint16_t* from = static_cast<const uint16_t*>(call.plain.panels) + panel * size;
    if (call.counts) {
      uint32_t count = 1;
      for (int64_t index = 0; index < size; ++index) count += codes[from[index] >> 8] / outlying;
      call.counts[panel] = count;
      continue;
    }
    uint8_t* to = static_cast<uint8_t*>(call.coded.panels) + panel * call.coded.panel_bytes();
    uint32_t* outlier = call.coded.coding.outliers + call.coded.coding.first_outliers[panel];
    for (int64_t start = 0; start < size; start += CodedPlace::run) {
      const CodedPlace place(start);
      for (int offset = 0; offset < CodedPlace::run; ++offset) {
        const uint16_t bits = from[start + offset];
        const uint8_t code = codes[bits >> 8];
        if (code == outlying) *outlier++ = (start + offset) << 8 | bits >> 8;
        to[place.code + offset] = place.shift ? to[place.code + offset] | code << 4 : code % 16;
        to[place.low + offset] = bits;
      }
    }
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
