# Part of tensord's tests, or by itself a project of cuda_parity alone, which needs no library.
get_filename_component(root ${CMAKE_CURRENT_SOURCE_DIR}/../.. ABSOLUTE)
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  cmake_minimum_required(VERSION 3.18)
  project(cuda_parity LANGUAGES C)
  set(CMAKE_BUILD_TYPE RelWithDebInfo)
  set(CMAKE_C_STANDARD 11)
  add_compile_definitions(_GNU_SOURCE)
  add_library(td_warnings INTERFACE)
  find_package(Threads REQUIRED)
  add_subdirectory(${root}/kernels kernels)
  add_subdirectory(${root}/kernels/cuda kernels/cuda)
endif()

set(pool_sources base/buffer.c base/error.c base/heap.c base/log.c base/scratch.c base/text.c
  gpu/calibration.c gpu/card.c gpu/cuda.c gpu/samples.c gpu/selftest.c pool/pool.c)
list(TRANSFORM pool_sources PREPEND ${root}/core/)
add_library(td_parity OBJECT parity.c ${pool_sources})
target_link_libraries(td_parity PUBLIC td_kernels Threads::Threads m PRIVATE td_warnings)

add_executable(cuda_parity)
target_link_libraries(cuda_parity PRIVATE td_parity td_cuda)
if(NOT TENSORD_TESTS)
  return()
endif()

add_library(td_cuda_double STATIC double.c host_kernel.c)
target_link_libraries(td_cuda_double PUBLIC td_kernels Threads::Threads PRIVATE td_warnings)

# The Python package's library, with the host in place of a GPU.
add_library(td_host_launch STATIC host_launch.c host_kernel.c)
target_link_libraries(td_host_launch PUBLIC td_kernels PRIVATE td_warnings)
set_target_properties(td_host_launch PROPERTIES POSITION_INDEPENDENT_CODE ON)
if(TARGET td_client)
  add_library(td_client_double MODULE)
  target_link_libraries(td_client_double PRIVATE td_part td_host_launch)
endif()

add_executable(cuda_parity_double)
target_link_libraries(cuda_parity_double PRIVATE td_parity td_cuda_double)

add_executable(tensord_double ${root}/server/main.c)
target_link_libraries(tensord_double PRIVATE td_server td_core td_cuda_double td_warnings)

foreach(name test_cuda_kernel test_cuda_pool)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE td_core td_cuda_double td_warnings PkgConfig::cmocka)
  add_test(NAME ${name} COMMAND ${name})
endforeach()

get_target_property(ptx td_cuda TD_PTX)
if(ptx)
  add_test(NAME test_cuda_ptx
    COMMAND ${CMAKE_COMMAND} -DPTX=${ptx} -P ${CMAKE_CURRENT_SOURCE_DIR}/check_ptx.cmake)
endif()
if(ptx AND TARGET td_client)
  get_target_property(ptx td_client TD_PTX)
  add_test(NAME test_cuda_client_ptx
    COMMAND ${CMAKE_COMMAND} -DPTX=${ptx} -P ${CMAKE_CURRENT_SOURCE_DIR}/check_ptx.cmake)
endif()
