// Run-time choice of vector instructions.
//
// A kernel declares `template <Isa> ... f(...)`, specialises it for `kIsa` in a file listed under
// SIMD_SOURCES in CMakeLists.txt, and calls it through `dispatch`.
#pragma once

namespace stanchion {

// In rising order. `baseline` is SSE2 on x86-64 and NEON on Arm.
enum class Isa { baseline, avx2, avx512 };

// The best that the CPU has, or the one named by the STANCHION_SIMD environment variable.
// Throws std::invalid_argument if that names one that the CPU lacks.
Isa active_isa();

const char* isa_name(Isa isa);

// Calls `call.operator()<isa>()` for the active instruction set.
template <class Call>
decltype(auto) dispatch(Call&& call) {
  switch (active_isa()) {
#if defined(__x86_64__)
    case Isa::avx512:
      return call.template operator()<Isa::avx512>();
    case Isa::avx2:
      return call.template operator()<Isa::avx2>();
#endif
    default:
      return call.template operator()<Isa::baseline>();
  }
}

}  // namespace stanchion
