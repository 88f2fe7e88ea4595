// A packed weight as Python holds it: a flat tensor in the weight's dtype. A header comes first, then the
// panels and, if they are coded, each panel's first outlier and the outliers.
#pragma once

#include <array>
#include <cstring>
#include <numeric>
#include <vector>

#include "cpu/launch.h"

namespace fastlm::cpu {

struct PackedHeader {
  int64_t rows, depth, gated;
  int64_t outliers;  // each panel's end mark included, so 0 only if the panels are plain
  uint8_t table[16];
  char padding[80];  // the panels start on a pair of cache lines

  PackedWeight weight(char* panels, DType dtype) const {
    PackedWeight result = {panels, rows, depth, dtype, gated != 0, {.is_used = outliers > 0}};
    if (panels && outliers) {
      std::memcpy(result.coding.table, table, sizeof table);
      result.coding.first_outliers =
          reinterpret_cast<uint32_t*>(panels + result.panel_count() * result.panel_bytes());
      result.coding.outliers = result.coding.first_outliers + result.panel_count();
    }
    return result;
  }

  int64_t elements(DType dtype) const {
    const PackedWeight shape = weight(nullptr, dtype);
    const int64_t words = outliers ? shape.panel_count() + outliers : 0;
    return (sizeof *this + shape.panel_count() * shape.panel_bytes() + 4 * words) / size_of(dtype);
  }
};

inline bool is_aligned(const Tensor& packed) {
  return reinterpret_cast<uintptr_t>(packed.data) % alignof(uint32_t) == 0;
}

inline PackedWeight open_packed(const Tensor& packed) {
  constexpr const char* message = "the weight was not packed by the cpu back end";
  const int64_t size = packed.shape[0];
  require(packed.is_floating() && packed.is(packed.dtype, {size}) && size > int64_t{sizeof(PackedHeader)},
          message);
  PackedHeader header;
  std::memcpy(&header, packed.data, sizeof header);
  require(header.rows > 0 && header.depth > 0 && header.rows <= 2 * size / header.depth, message);
  require(header.outliers == 0 ||
              (packed.dtype == DType::bfloat16 && header.outliers > 0 && header.outliers < size),
          message);
  require(header.elements(packed.dtype) == size, message);
  require(is_aligned(packed), message);
  const PackedWeight weight = header.weight(static_cast<char*>(packed.data) + sizeof header, packed.dtype);
  if (const Coding& coding = weight.coding; coding.is_used) {
    // Then every walk over the outliers starts and ends inside the tensor.
    const uint32_t latest = *std::max_element(coding.first_outliers, coding.outliers);
    require(latest < header.outliers && coding.outliers[header.outliers - 1] == Coding::end_mark, message);
  }
  return weight;
}

// `allocate` makes a flat tensor of so many elements in this dtype.
inline std::pair<py::object, PackedWeight> new_packed(const PackedHeader& header, DType dtype,
                                                      const py::function& allocate) {
  py::object result = allocate(header.elements(dtype));
  Tensor packed;
  binding::read(result, packed);
  require(packed.is(dtype, {header.elements(dtype)}) && is_aligned(packed),
          "allocate must return a flat, aligned tensor in the weight's dtype");
  std::memcpy(packed.data, &header, sizeof header);
  return {result, header.weight(static_cast<char*>(packed.data) + sizeof header, dtype)};
}

inline py::object pack_weight(const Kernels& kernels, const Tensor& weight, bool gated,
                              const py::function& allocate) {
  const auto [rows, depth] = std::pair(weight.shape[0], weight.shape[1]);
  require(weight.is_floating() && weight.ndim == 2 && rows > 0 && depth > 0,
          "the weight must be floating, 2-D and not empty");
  // Only an expanded weight can be larger, and its size in bytes would overflow.
  require(rows <= INT32_MAX && depth <= INT32_MAX && rows * depth < int64_t{1} << 48,
          "the weight is too large to pack");
  require(!gated || rows % 2 == 0, "a gated weight must have an even number of rows");
  const auto [result, packed] = new_packed({rows, depth, gated, 0, {}, {}}, weight.dtype, allocate);
  launch(kernels.pack_weight, {weight, packed});
  return result;
}

// The 16 commonest high bytes, in a sample.
inline void choose_table(const PackedWeight& plain, uint8_t* table) {
  const int64_t size = plain.panel_count() * plain.panel_size();
  std::array<int64_t, 256> counts = {};
  for (int64_t index = 0; index < size; index += size >> 15 | 1)
    ++counts[static_cast<const uint16_t*>(plain.panels)[index] >> 8];
  std::array<uint8_t, 256> bytes;
  std::iota(bytes.begin(), bytes.end(), 0);
  std::ranges::stable_sort(bytes, [&](int a, int b) { return counts[a] > counts[b]; });
  std::copy_n(bytes.begin(), 16, table);
}

// The same weight in 12 bits each, or None if it has too many outliers for that to pay.
inline py::object code_weight(const Kernels& kernels, const Tensor& packed, const py::function& allocate) {
  constexpr int64_t weights_an_outlier = 512;  // each costs a mispredicted branch
  const PackedWeight plain = open_packed(packed);
  require(plain.dtype == DType::bfloat16 && !plain.coding.is_used, "only plain bfloat16 panels can be coded");
  if (plain.panel_size() >= Coding::end_mark >> 8) return py::none();
  PackedHeader header = {plain.rows, plain.depth, plain.gated, 0, {}, {}};
  choose_table(plain, header.table);
  std::vector<uint32_t> counts(plain.panel_count());
  launch(kernels.code_weight, {plain, header.table, counts.data(), {}});
  header.outliers = std::accumulate(counts.begin(), counts.end(), int64_t{0});
  const int64_t allowed = plain.panel_count() * (1 + plain.panel_size() / weights_an_outlier);
  if (header.outliers > std::min<int64_t>(allowed, INT32_MAX)) return py::none();
  const auto [result, coded] = new_packed(header, plain.dtype, allocate);
  std::exclusive_scan(counts.begin(), counts.end(), coded.coding.first_outliers, uint32_t{0});
  launch(kernels.code_weight, {plain, header.table, nullptr, coded});
  return result;
}

}  // namespace fastlm::cpu
