add_library(td_kernels STATIC dtype.c kernels.c cpu/scalar.c)
target_link_libraries(td_kernels PRIVATE td_warnings)
target_include_directories(td_kernels PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
set_target_properties(td_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON)
# At -O3 gcc unrolls the unpackers' byte loops before it vectorises them, and runs 5 times slower.
target_compile_options(td_kernels PRIVATE -O2 -ftree-vectorize)
# Tracking variables through this much inlining would double the time to compile it.
target_compile_options(td_kernels PRIVATE $<$<CONFIG:RelWithDebInfo>:-g1>)

# Instrumenting the kernels makes the fuzzers slow to build, and `./run sanitize` covers them.
if(TENSORD_SANITIZE MATCHES "fuzzer")
  target_compile_options(td_kernels PRIVATE -fno-sanitize=all)
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mf16c -mfma -mbmi -mbmi2)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  target_sources(td_kernels PRIVATE cpu/avx2.c cpu/avx512.c)
  set_source_files_properties(cpu/avx2.c PROPERTIES COMPILE_OPTIONS "${avx2}")
  set_source_files_properties(cpu/avx512.c PROPERTIES COMPILE_OPTIONS "${avx512}")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(td_kernels PRIVATE cpu/neon.c)
endif()

add_subdirectory(reduce)
target_link_libraries(td_kernels PUBLIC td_reduce)
