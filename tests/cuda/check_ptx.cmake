# cmake -DPTX=FILE -P check_ptx.cmake: fails unless the kernels' arithmetic is IEEE's.
file(STRINGS ${PTX} lines REGEX "\\.entry|\\.ftz|\\.approx|div\\.full|fma\\.")
foreach(line IN LISTS lines)
  if(line MATCHES "\\.entry")
    set(kernel "${line}")
  # The merge's reference calls fmaf for its sum.
  elseif(line MATCHES "[a-z]" AND NOT (kernel MATCHES "td_merge_tile" AND line MATCHES "fma\\.rn\\.f32"))
    message(FATAL_ERROR "${PTX} flushes subnormals, approximates or fuses: ${line}")
  endif()
endforeach()
file(STRINGS ${PTX} exact REGEX "mul\\.rn\\.f32")
if(NOT exact)
  message(FATAL_ERROR "${PTX} has no multiplication that is kept from being fused")
endif()
