file(GLOB sources CONFIGURE_DEPENDS commands/*.c http/*.c routes/*.c)
add_library(td_server STATIC ${sources})
target_link_libraries(td_server PUBLIC td_config td_core PkgConfig::microhttpd PRIVATE td_warnings)

add_executable(tensord main.c)
target_link_libraries(tensord PRIVATE td_server td_core td_cuda td_warnings)
set_target_properties(tensord PROPERTIES ENABLE_EXPORTS ON RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
