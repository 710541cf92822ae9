add_executable(time_kinds time_kinds.c)
target_link_libraries(time_kinds PRIVATE td_core td_warnings)
set_target_properties(time_kinds PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
