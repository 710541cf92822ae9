add_library(td_kernels STATIC dtype.c kernels.c cpu/scalar.c)
target_link_libraries(td_kernels PRIVATE td_warnings)
target_include_directories(td_kernels PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
# At -O3 gcc unrolls the unpackers' byte loops before it vectorises them, and runs 5 times slower.
target_compile_options(td_kernels PRIVATE -O2 -ftree-vectorize)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(td_kernels PRIVATE cpu/avx2.c)
  set_source_files_properties(cpu/avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c;-mfma")
endif()

add_subdirectory(reduce)
target_link_libraries(td_kernels PUBLIC td_reduce)
