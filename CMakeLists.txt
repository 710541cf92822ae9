cmake_minimum_required(VERSION 3.18)
project(tensord VERSION 0.1.0 LANGUAGES C)

option(TENSORD_WERROR "Treat warnings as errors" OFF)
option(TENSORD_TESTS "Build the unit tests and benchmark programs (needs cmocka)" OFF)
set(TENSORD_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_VISIBILITY_PRESET hidden) # plugins see only what tensord_plugin.h declares
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_definitions(_GNU_SOURCE _FILE_OFFSET_BITS=64 TD_VERSION="${PROJECT_VERSION}")

# A small request makes hundreds of calls into libc, each with a cold branch predictor.
add_compile_options($<$<COMPILE_LANGUAGE:C>:-fno-plt>)

add_library(td_warnings INTERFACE)
target_compile_options(td_warnings INTERFACE
  "$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wconversion;-Wshadow;-Wmissing-prototypes;-Wvla>"
  "$<$<AND:$<COMPILE_LANGUAGE:C>,$<BOOL:${TENSORD_WERROR}>>:-Werror>")

if(TENSORD_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:C>:-fsanitize=${TENSORD_SANITIZE};-fno-sanitize-recover=all>"
    "$<$<COMPILE_LANGUAGE:C>:-fno-omit-frame-pointer;-UNDEBUG>")
  add_link_options(-fsanitize=${TENSORD_SANITIZE})
endif()

find_package(Threads REQUIRED)
find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)
find_package(ZLIB REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(jansson REQUIRED IMPORTED_TARGET jansson>=2.13)
pkg_check_modules(cbor REQUIRED IMPORTED_TARGET libcbor>=0.8)
pkg_check_modules(microhttpd REQUIRED IMPORTED_TARGET libmicrohttpd>=0.9.75)
pkg_check_modules(gnutls REQUIRED IMPORTED_TARGET gnutls>=3.6)
pkg_check_modules(inih REQUIRED IMPORTED_TARGET inih)
pkg_check_modules(systemd REQUIRED IMPORTED_TARGET libsystemd)

add_subdirectory(kernels)
add_subdirectory(kernels/cuda)
add_subdirectory(core)
add_subdirectory(core/client)
add_subdirectory(config)
add_subdirectory(config/reference)
add_subdirectory(server)
add_subdirectory(deploy)

if(TENSORD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
