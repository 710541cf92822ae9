# The Python package's library, which the package finds in build/ when it is run from the checkout.
# setup.py builds the same without CMake.
add_library(td_part OBJECT native/part.c)
target_link_libraries(td_part PUBLIC td_kernels PRIVATE td_warnings)
set_target_properties(td_part PROPERTIES POSITION_INDEPENDENT_CODE ON)

# Python cannot load a library that has a sanitizer.
if(TENSORD_SANITIZE)
  return()
endif()

add_library(td_client MODULE)
target_link_libraries(td_client PRIVATE td_part td_warnings)
target_link_options(td_client PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(td_client PROPERTIES OUTPUT_NAME tensord LINKER_LANGUAGE C)
if(NOT TENSORD_TESTS)
  set_target_properties(td_part td_client PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

get_target_property(nvcc td_cuda TD_NVCC)
if(NOT nvcc)
  target_sources(td_client PRIVATE native/absent.c)
  return()
endif()

file(GLOB_RECURSE headers CONFIGURE_DEPENDS native/*.h ${PROJECT_SOURCE_DIR}/kernels/*.h)
set(kept ${CMAKE_CURRENT_BINARY_DIR}/kept)
add_custom_command(OUTPUT launch.o
  COMMAND ${CMAKE_COMMAND} -E make_directory ${kept}
  COMMAND ${nvcc} -Xcompiler=-Wall,-Wextra $<$<BOOL:${TENSORD_WERROR}>:-Werror=all-warnings>
    --keep --keep-dir=${kept} -I${PROJECT_SOURCE_DIR}
    -c ${CMAKE_CURRENT_SOURCE_DIR}/native/launch.cu -o launch.o
  DEPENDS native/launch.cu ${headers}
  COMMENT "Building CUDA object launch.o"
  COMMAND_EXPAND_LISTS VERBATIM)
target_sources(td_client PRIVATE launch.o)
target_link_libraries(td_client
  PRIVATE ${CUDA_cudart_static_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS} rt)
set_target_properties(td_client PROPERTIES TD_PTX ${kept}/launch.ptx)
