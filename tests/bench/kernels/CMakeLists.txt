# The inner loops of suite_kernels.py, which loads this with ctypes.
add_library(bench_kernels MODULE passes.c)
target_link_libraries(bench_kernels PRIVATE td_kernels td_warnings)
set_target_properties(bench_kernels PROPERTIES C_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
