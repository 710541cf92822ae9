# Preloaded into the daemon by tests/e2e/service/test_faults.py. It runs before a sanitizer is ready, so it
# is built without one.
add_library(faults MODULE faults.c)
target_compile_options(faults PRIVATE -fno-sanitize=all)
target_link_options(faults PRIVATE -fno-sanitize=all)
target_link_libraries(faults PRIVATE td_warnings ${CMAKE_DL_LIBS})
set_target_properties(faults PROPERTIES C_VISIBILITY_PRESET default)
