// Stands in for csrc/cpu/amx_permission.h: emulated tiles need no permission.
#pragma once

namespace fastlm::cpu {

inline bool enable_amx() {
  return true;
}

}  // namespace fastlm::cpu
