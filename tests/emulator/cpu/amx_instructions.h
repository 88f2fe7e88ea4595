// Stands in for csrc/cpu/amx_instructions.h, so that the AMX kernels run on any CPU with AVX-512 and
// AddressSanitizer sees what they load and store. What would fault on the real tiles traps here.
#pragma once

#include <immintrin.h>

#include "cpu/worker.h"

namespace fastlm::cpu::FASTLM_ISA::tiles {

struct Register {
  int rows;  // 0 unless this thread has configured its tiles
  __m512i data[16];
};

inline thread_local Register registers[8];

inline void require(bool condition) {
  if (!condition) __builtin_trap();
}

inline Register& configured(int tile) {
  require(registers[tile].rows > 0);
  return registers[tile];
}

template <class Configuration>
void load_configuration(const Configuration& configuration) {
  for (int tile = 0; tile < 8; ++tile) {
    require(configuration.row_bytes[tile] == cache_line && configuration.rows[tile] <= 16);
    registers[tile] = {configuration.rows[tile], {}};
  }
}

inline void release() {
  for (Register& tile : registers) tile.rows = 0;
}

template <int tile>
void zero() {
  for (__m512i& row : configured(tile).data) row = _mm512_setzero_si512();
}

template <int tile>
void load(const void* from, int64_t stride, bool = false) {
  Register& to = configured(tile);
  for (int row = 0; row < to.rows; ++row)
    to.data[row] = _mm512_loadu_si512(static_cast<const char*>(from) + row * stride);
}

template <int tile>
void store(void* to, int64_t stride) {
  const Register& from = configured(tile);
  for (int row = 0; row < from.rows; ++row)
    _mm512_storeu_si512(static_cast<char*>(to) + row * stride, from.data[row]);
}

// As on the real tiles, the 32 products are summed before they join the running sum.
[[gnu::no_sanitize("address", "undefined")]] inline void add_product(Register& sums, const Register& left,
                                                                     const Register& right) {
  require(left.rows == sums.rows && right.rows == 16);
  for (int row = 0; row < sums.rows; ++row) {
    __m512 products = _mm512_setzero_ps();
    for (int pair = 0; pair < 16; ++pair) {
      const __m512i factors = _mm512_set1_epi32(__v16si(left.data[row])[pair]);
      products = _mm512_dpbf16_ps(products, __m512bh(factors), __m512bh(right.data[pair]));
    }
    sums.data[row] = __m512i(__m512(sums.data[row]) + products);
  }
}

template <int sums, int left, int right>
void add_product() {
  add_product(configured(sums), configured(left), configured(right));
}

}  // namespace fastlm::cpu::FASTLM_ISA::tiles
