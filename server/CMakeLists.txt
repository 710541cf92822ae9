file(GLOB_RECURSE embedded CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} web/* openapi.json)
add_custom_command(OUTPUT embedded_files.c
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=${CMAKE_CURRENT_BINARY_DIR}/embedded_files.c
          "-DFILES=${embedded}" -P embed.cmake
  DEPENDS embed.cmake ${embedded} WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} VERBATIM)

file(GLOB sources CONFIGURE_DEPENDS */*.c)
add_library(td_server STATIC ${sources} embedded_files.c)
target_link_libraries(td_server PUBLIC td_config td_core PkgConfig::microhttpd
  PRIVATE td_warnings PkgConfig::gnutls PkgConfig::systemd)

add_executable(tensord main.c)
target_link_libraries(tensord PRIVATE td_server td_core td_cuda td_warnings)
set_target_properties(tensord PROPERTIES ENABLE_EXPORTS ON RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
