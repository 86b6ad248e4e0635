cmake_minimum_required(VERSION 3.20)
project(clique LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(CSRC ${CMAKE_SOURCE_DIR}/kernels/clique_kernels/csrc)
set(LAYOUT ${CMAKE_SOURCE_DIR}/proto/clique_proto/layout.py)
add_custom_command(
  OUTPUT ${CMAKE_BINARY_DIR}/layout.h
  COMMAND Python::Interpreter -P ${LAYOUT} ${CMAKE_BINARY_DIR}/layout.h
  DEPENDS ${LAYOUT})
set(SHAPES ${CMAKE_SOURCE_DIR}/kernels/clique_kernels/shapes.py)
add_custom_command(
  OUTPUT ${CMAKE_BINARY_DIR}/shapes.h
  COMMAND ${CMAKE_COMMAND} -E env PYTHONPATH=${CMAKE_SOURCE_DIR}/proto
          ${Python_EXECUTABLE} -BP ${SHAPES} ${CMAKE_BINARY_DIR}/shapes.h
  DEPENDS ${SHAPES} ${LAYOUT})
add_custom_target(layout DEPENDS ${CMAKE_BINARY_DIR}/layout.h ${CMAKE_BINARY_DIR}/shapes.h)
include_directories(${CMAKE_BINARY_DIR} ${CSRC} ${CSRC}/..)
add_compile_options(-O3 -Wall -Wextra -ffp-contract=off)

file(GLOB SOURCES CONFIGURE_DEPENDS ${CSRC}/*/*.cpp)
set(LOOPS ${CSRC}/simd/loops.cpp ${CSRC}/simd/codec_loops.cpp ${CSRC}/simd/norm_loops.cpp)
list(REMOVE_ITEM SOURCES ${LOOPS})
nanobind_add_module(_host NOMINSIZE ${SOURCES})
add_dependencies(_host layout)
target_link_libraries(_host PRIVATE Python::NumPy Threads::Threads)
# See bindings/python_calls.cpp.
target_link_options(_host PRIVATE
  LINKER:--wrap=PyObject_Vectorcall,--wrap=PyObject_VectorcallMethod,--wrap=PyObject_GetAttr)

# The loops are compiled once for each instruction set; instruction_sets.cpp picks one at run time.
function(add_loops name)
  add_library(loops_${name} OBJECT ${LOOPS})
  add_dependencies(loops_${name} layout)
  target_compile_definitions(loops_${name} PRIVATE CLIQUE_ISA=${name})
  target_compile_options(loops_${name} PRIVATE -Wno-psabi -Wno-unused-function ${ARGN})
  target_link_libraries(_host PRIVATE loops_${name})
endfunction()

add_loops(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_loops(avx2 -mavx2 -mf16c)
  add_loops(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c)
endif()

install(TARGETS _host LIBRARY DESTINATION clique_kernels)
