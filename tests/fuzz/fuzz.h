/* What the fuzz targets share. */
#pragma once

#include "core/catalog/snapshot.h"
#include "core/view/view.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define REQUIRE(condition) ((condition) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #condition))
_Noreturn void fuzz_fail(const char *file, int line, const char *condition);

const td_engine *fuzz_engine(void);
/* The models that seeds_requests.py wrote. */
const td_snapshot *fuzz_catalog(void);
/* A file with these bytes, which lasts until the next call. */
td_file fuzz_file(const void *bytes, size_t size);
/* A terminated copy of the bytes, in the arena. */
char *fuzz_text(td_arena *arena, const uint8_t *data, size_t size);
/* Requires that the error be one that blames the client, and that it say something. */
void fuzz_require_refusal(td_status status, const td_error *err);
