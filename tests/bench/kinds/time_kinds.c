/* time_kinds DIR ROUNDS: for each round, prints the CPU seconds of a whole scan, and then those of
 * classifying every model again. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "core/catalog/scan.h"

static double cpu_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static td_status classify_again(const td_model *model, td_error *err)
{
    if (model->code != TD_OK)
        return td_fail(err, model->code, "%s", model->message);
    td_kind kind;
    td_arena arena = {0};
    td_classify(&kind, model->tensors, model->tensor_count,
                model->members->table->declared_architecture, &arena);
    td_status status = td_arena_check(&arena, err);
    if (status == TD_OK && strcmp(kind.why, model->kind.why) != 0)
        status = td_fail(err, TD_INVALID_MODEL, "%s: the scan did other work", model->id);
    td_arena_free(&arena);
    return status;
}

static td_status time_round(const td_roots *roots, td_error *err)
{
    td_snapshot *snapshot;
    double start = cpu_seconds();
    TD_TRY(td_scan_roots(&snapshot, &(td_scan_options){.roots = roots}, err));
    double scanned = cpu_seconds();
    td_status status = TD_OK;
    for (size_t i = 0; status == TD_OK && i < snapshot->model_count; i++)
        status = classify_again(snapshot->models[i], err);
    printf("%.9f %.9f\n", scanned - start, cpu_seconds() - scanned);
    td_snapshot_unref(snapshot);
    return status;
}

int main(int argc, char **argv)
{
    uint64_t rounds;
    if (argc != 3 || !td_parse_u64(&rounds, td_text_of(argv[2]))) {
        fputs("usage: time_kinds DIR ROUNDS\n", stderr);
        return 2;
    }
    td_roots roots = {0};
    td_error err;
    td_status status = td_roots_add(&roots, argv[1], &err);
    while (status == TD_OK && rounds-- > 0)
        status = time_round(&roots, &err);
    td_roots_free(&roots);
    if (status != TD_OK)
        fprintf(stderr, "%s\n", err.message);
    return status != TD_OK;
}
