# td_kernels: every CPU kernel. It needs nothing but a C compiler.
add_library(td_kernels STATIC dtype.c kernels.c cpu/scalar.c quant/decode.c reduce/reduce.c)
target_link_libraries(td_kernels PUBLIC m PRIVATE td_warnings)
target_include_directories(td_kernels PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
set_target_properties(td_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON)

# A fused multiply-add rounds once instead of twice, so results would differ between CPUs. The flag
# is public because the headers hold arithmetic too.
target_compile_options(td_kernels PUBLIC $<$<COMPILE_LANGUAGE:C>:-ffp-contract=off>)
# At -O3 gcc unrolls the unpackers' byte loops before it vectorises them, and runs 5 times slower.
target_compile_options(td_kernels PRIVATE -O2 -ftree-vectorize)
# Tracking variables through this much inlining would double the time to compile it.
target_compile_options(td_kernels PRIVATE $<$<CONFIG:RelWithDebInfo>:-g1>)

# Instrumenting the kernels makes the fuzzers slow to build, and `./run sanitize` covers them.
if(TENSORD_SANITIZE MATCHES "fuzzer")
  target_compile_options(td_kernels PRIVATE -fno-sanitize=all)
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_sources cpu/avx2.c quant/avx2.c reduce/avx2.c)
  set(avx2 -mavx2 -mf16c -mfma -mbmi -mbmi2)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  target_sources(td_kernels PRIVATE ${avx2_sources} cpu/avx512.c)
  set_source_files_properties(${avx2_sources} PROPERTIES COMPILE_OPTIONS "${avx2}")
  set_source_files_properties(cpu/avx512.c PROPERTIES COMPILE_OPTIONS "${avx512}")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(td_kernels PRIVATE cpu/neon.c)
endif()
