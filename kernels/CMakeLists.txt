# td_kernels: every CPU kernel. It needs nothing but a C compiler.
add_library(td_kernels STATIC)
target_link_libraries(td_kernels PUBLIC m PRIVATE td_warnings)
target_include_directories(td_kernels PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
set_target_properties(td_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON)

string(REPLACE AMD64 x86_64 machine "${CMAKE_SYSTEM_PROCESSOR}")
string(REPLACE arm64 aarch64 machine "${machine}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS sources.txt)
file(STRINGS sources.txt lines REGEX "^(cc|nvcc|any|${machine}) ")
foreach(line IN LISTS lines)
  separate_arguments(flags UNIX_COMMAND "${line}")
  list(POP_FRONT flags key)
  set(files ${flags})
  list(FILTER files EXCLUDE REGEX "^-")
  list(FILTER flags INCLUDE REGEX "^-")
  if(key STREQUAL "cc")
    target_compile_options(td_kernels PRIVATE ${flags})
  elseif(key STREQUAL "nvcc")
    set_property(TARGET td_kernels APPEND PROPERTY TD_NVCC_FLAGS ${flags})
  else()
    target_sources(td_kernels PRIVATE ${files})
    set_source_files_properties(${files} PROPERTIES COMPILE_OPTIONS "${flags}")
  endif()
endforeach()

# The headers hold arithmetic too.
target_compile_options(td_kernels INTERFACE $<$<COMPILE_LANGUAGE:C>:-ffp-contract=off>)
# Tracking variables through this much inlining would double the time to compile it.
target_compile_options(td_kernels PRIVATE $<$<CONFIG:RelWithDebInfo>:-g1>)

# Instrumenting the converters makes the fuzzers slow to build, and `./run sanitize` covers them.
if(TENSORD_SANITIZE MATCHES "fuzzer")
  file(GLOB converters cpu/*.c)
  set_property(SOURCE ${converters} APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=all)
endif()
