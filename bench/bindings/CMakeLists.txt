cmake_minimum_required(VERSION 3.20)
project(call_overhead LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(nanobind CONFIG REQUIRED)
pybind11_add_module(with_pybind11 NO_EXTRAS with_pybind11.cpp)
nanobind_add_module(with_nanobind NOMINSIZE with_nanobind.cpp)
