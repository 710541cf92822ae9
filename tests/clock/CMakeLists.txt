# Preloaded into the daemon by tests/support/clock.py. It runs before a sanitizer is ready, so it is
# built without one.
add_library(clock MODULE clock.c)
target_compile_options(clock PRIVATE -fno-sanitize=all)
target_link_options(clock PRIVATE -fno-sanitize=all)
target_link_libraries(clock PRIVATE td_warnings)
set_target_properties(clock PROPERTIES C_VISIBILITY_PRESET default)
