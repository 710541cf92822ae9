pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)

# Each unit/test_*.c is one cmocka program.
file(GLOB unit_tests CONFIGURE_DEPENDS unit/test_*.c)
foreach(source IN LISTS unit_tests)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE td_server td_core PkgConfig::cmocka)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endforeach()

# A directory with programs of another kind brings its own CMakeLists.txt.
file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt */*/CMakeLists.txt)
foreach(list IN LISTS lists)
  get_filename_component(directory ${list} DIRECTORY)
  add_subdirectory(${directory})
endforeach()
