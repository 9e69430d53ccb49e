include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "No working nvcc: building without the CUDA module")
  return()
endif()

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known ERROR_QUIET)
if(NOT known MATCHES sm_90)
  message(STATUS "nvcc is older than 11.8: building without the CUDA module")
  return()
endif()

# Machine code for Ampere, Ada and Hopper, and PTX for later chips. CUDAARCHS overrides this.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
enable_language(CUDA)

pybind11_add_module(_cuda NO_EXTRAS module.cpp launch.cu)
set_target_properties(_cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -lineinfo>)
install(TARGETS _cuda DESTINATION stanchion)
