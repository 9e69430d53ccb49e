cmake_minimum_required(VERSION 3.20)
project(stanchion LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
include_directories(cpp)

set(STANCHION_SANITIZE "" CACHE STRING "Such as address,undefined or thread")
if(STANCHION_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=${STANCHION_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${STANCHION_SANITIZE})
endif()

find_package(Threads REQUIRED)
add_library(kernels STATIC
  cpp/aggregate/aggregate.cpp
  cpp/aggregate/geometric_median.cpp
  cpp/aggregate/recipe.cpp
  cpp/bellman/sweeper.cpp
  cpp/edit/plan.cpp
  cpp/edit/solver.cpp
  cpp/procrustes/procrustes.cpp
  cpp/procrustes/product.cpp
  cpp/runtime/isa.cpp
  cpp/runtime/thread_pool.cpp
  cpp/scheduler/gittins.cpp
  cpp/scheduler/policy.cpp
  cpp/scheduler/simulator.cpp
  cpp/wasserstein/wasserstein.cpp)
target_link_libraries(kernels PUBLIC Threads::Threads)

# Compiled once per instruction set; cpp/runtime/isa.hpp picks one at run time.
set(SIMD_SOURCES
  cpp/aggregate/combine_simd.cpp
  cpp/aggregate/distances_simd.cpp
  cpp/edit/tile_simd.cpp
  cpp/procrustes/batch_simd.cpp
  cpp/procrustes/product_simd.cpp
  cpp/scheduler/sort_simd.cpp
  cpp/wasserstein/pair_simd.cpp)

function(add_isa name)
  add_library(simd_${name} OBJECT ${SIMD_SOURCES})
  target_compile_definitions(simd_${name} PRIVATE STANCHION_ISA=${name})
  target_compile_options(simd_${name} PRIVATE -fno-math-errno -ffp-contract=fast ${ARGN})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:simd_${name}>)
endfunction()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TARGET_IS_X86_64)
add_isa(baseline)
if(TARGET_IS_X86_64)
  add_isa(avx2 -mavx2 -mfma)
  add_isa(avx512 -mavx2 -mfma -mavx512f -mavx512dq -mavx512bw -mavx512vl)
endif()

if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  # NO_EXTRAS: link-time optimisation could move code between instruction sets.
  pybind11_add_module(_cpu NO_EXTRAS
    cpp/bindings/aggregate.cpp
    cpp/bindings/bellman.cpp
    cpp/bindings/edit.cpp
    cpp/bindings/module.cpp
    cpp/bindings/procrustes.cpp
    cpp/bindings/scheduler.cpp
    cpp/bindings/wasserstein.cpp)
  target_link_libraries(_cpu PRIVATE kernels)
  install(TARGETS _cpu DESTINATION stanchion)

  option(STANCHION_CUDA "Build the CUDA module if nvcc is found" ON)
  if(STANCHION_CUDA)
    add_subdirectory(kernels/cuda)
  endif()
endif()
