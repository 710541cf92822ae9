# An object library, so that the program exports every function that a plugin may call.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "/core/client/native/")
add_library(td_core OBJECT ${sources})
target_link_libraries(td_core
  PUBLIC td_kernels PkgConfig::jansson OpenSSL::Crypto Threads::Threads m ${CMAKE_DL_LIBS}
  PRIVATE td_warnings PkgConfig::cbor ZLIB::ZLIB)
