#include "runtime/isa.hpp"

#include <cstdlib>
#include <stdexcept>
#include <string>

namespace stanchion {
namespace {

Isa best_isa() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::baseline;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  return avx512 ? Isa::avx512 : Isa::avx2;
#else
  return Isa::baseline;
#endif
}

Isa choose_isa() {
  const Isa best = best_isa();
  const char* wanted = std::getenv("STANCHION_SIMD");
  if (wanted == nullptr || *wanted == '\0') return best;
  std::string offered;
  for (int level = 0; level <= static_cast<int>(best); ++level) {
    const std::string name = isa_name(static_cast<Isa>(level));
    if (name == wanted) return static_cast<Isa>(level);
    offered += (level == 0 ? "" : ", ") + name;
  }
  throw std::invalid_argument("STANCHION_SIMD must be one of " + offered + " on this CPU, got '" +
                              wanted + "'");
}

}  // namespace

Isa active_isa() {
  static const Isa isa = choose_isa();
  return isa;
}

const char* isa_name(Isa isa) {
  if (isa == Isa::avx512) return "avx512";
  if (isa == Isa::avx2) return "avx2";
#if defined(__x86_64__)
  return "sse2";
#elif defined(__aarch64__)
  return "neon";
#else
  return "generic";
#endif
}

}  // namespace stanchion
