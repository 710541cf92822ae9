# A project by itself, for run.sh to cross-compile: kernels/, with its own flags, and its tests.
if(NOT CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  return()
endif()
cmake_minimum_required(VERSION 3.18)
project(neon_tests LANGUAGES C)
set(CMAKE_C_STANDARD 11)

add_library(td_warnings INTERFACE)
target_compile_options(td_warnings INTERFACE
  -Wall -Wextra -Wconversion -Wshadow -Wmissing-prototypes -Wvla -Werror)
add_subdirectory(../../kernels kernels)

foreach(name test_kernels test_lora test_quant test_reduce)
  add_executable(${name} ../unit/${name}.c)
  target_include_directories(${name} PRIVATE .)
  target_link_libraries(${name} PRIVATE td_kernels td_warnings -static)
endforeach()
