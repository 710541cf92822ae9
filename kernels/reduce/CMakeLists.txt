add_library(td_reduce STATIC reduce.c)
target_link_libraries(td_reduce PRIVATE td_warnings)
target_include_directories(td_reduce PRIVATE ${CMAKE_CURRENT_SOURCE_DIR}/../..)
# A fused multiply-add rounds once instead of twice, and the answers would differ between CPUs.
target_compile_options(td_reduce PRIVATE -O2 PUBLIC $<$<COMPILE_LANGUAGE:C>:-ffp-contract=off>)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(td_reduce PRIVATE avx2.c)
  set_source_files_properties(avx2.c PROPERTIES COMPILE_OPTIONS -mavx2)
endif()
