set(sources scalar.c)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND sources avx2.c)
  set_source_files_properties(avx2.c TARGET_DIRECTORY td_kernels
    PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
endif()
target_sources(td_kernels PRIVATE ${sources})
# These products are not exact, so fusing one with an addition would change bits.
set_property(SOURCE ${sources} TARGET_DIRECTORY td_kernels
  APPEND PROPERTY COMPILE_OPTIONS -ffp-contract=off)
