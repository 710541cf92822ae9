# The references that follow from the settings table. A cross build cannot run their generator.
if(CMAKE_CROSSCOMPILING)
  return()
endif()

add_executable(fill_reference fill.c)
target_link_libraries(fill_reference PRIVATE td_config td_core td_warnings)

set(references tensord.1 tensord.bash tensord.ini settings.md)
foreach(name IN LISTS references)
  add_custom_command(OUTPUT ${name}
    COMMAND fill_reference < ${CMAKE_CURRENT_SOURCE_DIR}/${name}.in > ${name}.new
    COMMAND ${CMAKE_COMMAND} -E rename ${name}.new ${name}
    DEPENDS fill_reference ${name}.in VERBATIM)
endforeach()
add_custom_target(manual ALL DEPENDS ${references})

# Two of them are also committed, to be read in the repository.
add_custom_target(reference
  COMMAND ${CMAKE_COMMAND} -E copy tensord.ini ${PROJECT_SOURCE_DIR}/config
  COMMAND ${CMAKE_COMMAND} -E copy settings.md ${PROJECT_SOURCE_DIR}/docs
  VERBATIM)
add_dependencies(reference manual)
