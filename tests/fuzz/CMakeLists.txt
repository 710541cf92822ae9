# One libFuzzer program for each parser. tests/fuzz/run.sh builds and runs them.
if(NOT TENSORD_SANITIZE MATCHES "fuzzer-no-link")
  return()
endif()

add_custom_target(fuzzers)

add_library(td_fuzz STATIC fuzz.c)
target_compile_definitions(td_fuzz PRIVATE FUZZ_MODELS="${PROJECT_BINARY_DIR}/corpus/models")
target_link_libraries(td_fuzz PUBLIC td_server PRIVATE td_warnings)

# Further arguments are definitions for the source.
function(add_fuzzer name source)
  add_executable(fuzz_${name} ${source})
  target_compile_definitions(fuzz_${name} PRIVATE ${ARGN})
  target_link_libraries(fuzz_${name} PRIVATE td_fuzz td_core td_warnings)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers fuzz_${name})
endfunction()

foreach(format safetensors gguf pytorch npy npz onnx burnpack)
  add_fuzzer(${format} fuzz_importer.c FUZZED_IMPORTER=td_format_${format}.importer)
endforeach()
add_fuzzer(shard_index fuzz_importer.c FUZZED_IMPORTER=td_shard_index_importer)
add_fuzzer(ollama_manifest fuzz_importer.c FUZZED_IMPORTER=td_ollama_manifest_importer)

add_fuzzer(distributed fuzz_distributed.c)
add_fuzzer(json fuzz_json.c)
add_fuzzer(path fuzz_path.c)
add_fuzzer(range fuzz_range.c)
add_fuzzer(recipe fuzz_recipe.c)
target_link_libraries(fuzz_recipe PRIVATE td_part td_host_launch)
add_fuzzer(tokens fuzz_tokens.c)
add_fuzzer(request fuzz_request.c)
target_link_options(fuzz_request PRIVATE
  LINKER:--wrap=MHD_get_connection_values,--wrap=MHD_lookup_connection_value
  LINKER:--wrap=MHD_create_response_from_buffer,--wrap=td_catalog_snapshot)
add_fuzzer(query fuzz_route.c FUZZ_BATCH=0)
add_fuzzer(batch fuzz_route.c FUZZ_BATCH=1)
foreach(name query batch)
  target_link_options(fuzz_${name} PRIVATE
    LINKER:--wrap=td_send,--wrap=td_send_file,--wrap=MHD_get_connection_values)
endforeach()
