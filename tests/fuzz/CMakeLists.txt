# One libFuzzer program for each parser. tests/fuzz/run.sh builds and runs them.
if(NOT TENSORD_SANITIZE MATCHES "fuzzer-no-link")
  return()
endif()

add_custom_target(fuzzers)

function(add_fuzzer name importer)
  add_executable(fuzz_${name} fuzz_importer.c)
  target_compile_definitions(fuzz_${name} PRIVATE FUZZED_IMPORTER=${importer})
  target_link_libraries(fuzz_${name} PRIVATE td_core)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers fuzz_${name})
endfunction()

foreach(format safetensors gguf pytorch npy npz onnx burnpack)
  add_fuzzer(${format} td_format_${format}.importer)
endforeach()
add_fuzzer(shard_index td_shard_index_importer)
add_fuzzer(ollama_manifest td_ollama_manifest_importer)
