# td_cuda: the CUDA driver where nvcc works, and otherwise one that says that it is absent.
#
# nvcc is run by a custom command. CMake's CUDA language would make the C++ compiler link every
# program, and would run the slow half of nvcc once for each architecture.
option(TENSORD_CUDA "Build the CUDA pool if a working nvcc is found" ON)
set(TENSORD_CUDA_ARCHITECTURES "" CACHE STRING
  "GPUs to compile for, oldest first, such as 86;90; empty means all that nvcc supports")

# Code for the first GPU of a generation runs on the rest of it.
function(list_generations out)
  execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code
    OUTPUT_VARIABLE listing ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+" all "${listing}")
  list(SORT all COMPARE NATURAL)
  foreach(architecture IN LISTS all)
    math(EXPR generation "${architecture} / 10")
    if(NOT generation EQUAL previous)
      list(APPEND firsts ${architecture})
    endif()
    set(previous ${generation})
  endforeach()
  set(${out} ${firsts} PARENT_SCOPE)
endfunction()

# Sets `nvcc` to the command that compiles, and `problem` if it does not work.
function(find_nvcc)
  set(architectures ${TENSORD_CUDA_ARCHITECTURES})
  if(NOT architectures)
    list_generations(architectures)
  endif()
  if(NOT architectures)
    set(problem "${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code lists nothing" PARENT_SCOPE)
    return()
  endif()
  list(GET architectures 0 oldest)
  list(JOIN architectures ",sm_" real)

  # The PTX is kept for GPUs newer than nvcc.
  get_target_property(flags td_kernels TD_NVCC_FLAGS)
  set(command ${CUDAToolkit_NVCC_EXECUTABLE} ${flags}
    -arch=compute_${oldest} -code=sm_${real},compute_${oldest})
  if(CMAKE_CUDA_HOST_COMPILER)
    list(APPEND command -ccbin=${CMAKE_CUDA_HOST_COMPILER})
  endif()
  set(nvcc ${command} PARENT_SCOPE)
  set(gpus "sm_${real}" PARENT_SCOPE)
  if("${command};${CUDAToolkit_VERSION}" STREQUAL "${TD_WORKING_NVCC}")
    return()
  endif()

  set(probe ${CMAKE_CURRENT_BINARY_DIR}/probe)
  separate_arguments(c_flags UNIX_COMMAND "${CMAKE_C_FLAGS} ${CMAKE_EXE_LINKER_FLAGS}")
  execute_process(COMMAND ${command} -c ${CMAKE_CURRENT_SOURCE_DIR}/probe.cu -o ${probe}.o
    RESULT_VARIABLE failed OUTPUT_VARIABLE said ERROR_VARIABLE said)
  if(NOT failed)
    execute_process(COMMAND ${CMAKE_C_COMPILER} ${CMAKE_C_COMPILER_ARG1} ${c_flags} ${probe}.o
      ${CUDA_cudart_static_LIBRARY} -pthread -ldl -lrt -o ${probe}
      RESULT_VARIABLE failed OUTPUT_VARIABLE said ERROR_VARIABLE said)
  endif()
  if(failed)
    set(problem "${CUDAToolkit_NVCC_EXECUTABLE} cannot build a program:\n${said}" PARENT_SCOPE)
  else()
    set(TD_WORKING_NVCC "${command};${CUDAToolkit_VERSION}" CACHE INTERNAL "")
  endif()
endfunction()

if(TENSORD_CUDA AND NOT CMAKE_CROSSCOMPILING)
  find_package(CUDAToolkit QUIET)
endif()
if(CUDAToolkit_NVCC_EXECUTABLE AND TENSORD_CUDA AND NOT CMAKE_CROSSCOMPILING)
  find_nvcc()
endif()

if(problem)
  message(WARNING "Building without CUDA, because ${problem}")
elseif(NOT nvcc)
  message(STATUS "Building without CUDA")
endif()
if(problem OR NOT nvcc)
  add_library(td_cuda STATIC absent.c)
  target_link_libraries(td_cuda PUBLIC td_kernels PRIVATE td_warnings)
  return()
endif()

message(STATUS "Building with CUDA ${CUDAToolkit_VERSION} for ${gpus}")
get_filename_component(root ${CMAKE_CURRENT_SOURCE_DIR}/../.. ABSOLUTE)
file(GLOB headers CONFIGURE_DEPENDS *.h ../*.h ../blocks/*.h ../lora/*.h ../quant/*.h)
set(kept ${CMAKE_CURRENT_BINARY_DIR}/kept)
add_custom_command(OUTPUT driver.o
  COMMAND ${CMAKE_COMMAND} -E make_directory ${kept}
  COMMAND ${nvcc} -Xcompiler=-Wall,-Wextra $<$<BOOL:${TENSORD_WERROR}>:-Werror=all-warnings>
    --keep --keep-dir=${kept} -I${root} -c ${CMAKE_CURRENT_SOURCE_DIR}/driver.cu -o driver.o
  DEPENDS driver.cu ${headers}
  COMMENT "Building CUDA object driver.o"
  COMMAND_EXPAND_LISTS VERBATIM)

# The static runtime looks for the driver when it is first called, so the program starts without.
add_library(td_cuda STATIC driver.o)
target_link_libraries(td_cuda
  PUBLIC td_kernels
  PRIVATE ${CUDA_cudart_static_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS} rt)
set_target_properties(td_cuda PROPERTIES LINKER_LANGUAGE C
  TD_PTX ${kept}/driver.ptx TD_NVCC "${nvcc}")
