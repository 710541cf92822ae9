#include "core/gpu/samples.h"

#include <stdio.h>

#include "core/base/util.h"

void td_sample_anything(uint8_t *bytes, size_t length, uint64_t seed)
{
    for (size_t i = 0; i < length; i++) {
        seed = seed * 6364136223846793005u + 1442695040888963407u; /* Knuth's MMIX generator */
        bytes[i] = (uint8_t)(seed >> 56);
    }
}

void td_sample_ordinary(uint8_t *bytes, size_t length, uint64_t seed)
{
    td_sample_anything(bytes, length, seed);
    /* The sign and the top of the exponent lie in an odd byte, whatever the width of the float. */
    for (size_t i = 1; i < length; i += 2)
        bytes[i] = (uint8_t)((bytes[i] & 0x83) + 0x3D);
}

/* ---- The layouts ---- */

#define FIELDS(rows, columns, width, ...)         \
    {                                             \
        rows, columns, .bits = width, __VA_ARGS__ \
    }
#define NUMBERS(rows, columns, type, width, ...) \
    FIELDS(rows, columns, width, .dtype = type, __VA_ARGS__)
#define MAP(entries) NUMBERS(TD_WHOLE, TD_WHOLE, TD_F32, 32 * (entries), )

// clang-format off
static const struct {
    const char *name;
    td_quant_layout layout;
} layouts[] = {
    {"GPTQ", {.codes = FIELDS(1, 1, 4, .words_transposed = true),
              .scales = NUMBERS(1, 128, TD_F16, 16, .transposed = true),
              .zeros = FIELDS(1, 128, 4, .transposed = true), .zero_offset = 1}},
    {"GPTQ, 3 bits, act-order", {.codes = FIELDS(1, 1, 3, .words_transposed = true),
              .scales = NUMBERS(1, 32, TD_F16, 16, .transposed = true),
              .zeros = FIELDS(1, 32, 3, .transposed = true),
              .group_index = NUMBERS(TD_WHOLE, 1, TD_I32, 32, )}},
    {"AWQ", {.codes = FIELDS(8, 1, 32, .packing = TD_PACK_AWQ_ROWS, .words_transposed = true),
              .scales = NUMBERS(1, 128, TD_F16, 16, .transposed = true),
              .zeros = FIELDS(1, 128, 4, .packing = TD_PACK_AWQ, .transposed = true)}},
    {"FP8 in blocks", {.codes = NUMBERS(1, 1, TD_F8_E4M3, 8, ),
              .scales = NUMBERS(5, 128, TD_F32, 32, )}},
    {"FP8 with divisors", {.codes = NUMBERS(1, 1, TD_F8_E5M2, 8, ),
              .scales = NUMBERS(1, 16, TD_F32, 32, ), .scales_divide = true}},
    {"INT8", {.codes = NUMBERS(1, 1, TD_I8, 8, ), .scales = NUMBERS(1, TD_WHOLE, TD_F32, 32, ),
              .constant = 127, .last_step = TD_LAST_DIVIDE}},
    {"6 bits with biases", {.codes = FIELDS(1, 1, 6, ), .scales = NUMBERS(1, 64, TD_BF16, 16, ),
              .biases = NUMBERS(1, 64, TD_BF16, 16, )}},
    {"5 bits in whole words", {.codes = FIELDS(1, 1, 5, .packing = TD_PACK_WHOLE_WORDS),
              .scales = NUMBERS(1, 32, TD_F16, 16, ), .zeros = NUMBERS(1, 32, TD_I8, 8, ),
              .outer = NUMBERS(TD_WHOLE, 1, TD_F32, 32, ), .last_step = TD_LAST_DIVIDE}},
    {"NF4 with mapped scales", {.codes = FIELDS(1, 1, 4, .packing = TD_PACK_HIGH_FIRST),
              .scales = NUMBERS(1, 64, TD_U8, 8, ), .outer = NUMBERS(1, 256, TD_F32, 32, ),
              .code_map = MAP(16), .scale_map = MAP(256), .constant = 0.0371f}},
    {"NVFP4 in tiles", {.codes = NUMBERS(1, 1, TD_F4, 4, ),
              .scales = NUMBERS(1, 16, TD_F8_E4M3, 8, .packing = TD_PACK_TILES),
              .outer = NUMBERS(TD_WHOLE, TD_WHOLE, TD_F32, 32, ), .last_step = TD_LAST_MULTIPLY}},
    {"MXFP4", {.codes = NUMBERS(1, 1, TD_F4, 4, ), .scales = NUMBERS(1, 32, TD_F8_E8M0, 8, )}},
};
// clang-format on

static const uint32_t ranks[] = {1, 16, TD_SAMPLE_MAX_RANK};

/* ---- The samples ---- */

/* Rows and columns before the part that a task computes, so that no index in it begins at 0. */
enum { TOP = 3, LEFT = 37, WIDTH = TD_SAMPLE_COLUMNS - LEFT };

size_t td_sample_room(size_t bytes)
{
    return bytes + (TD_SAMPLE_COLUMNS + TD_LORA_PANEL) * TD_SAMPLE_MAX_RANK * sizeof(float);
}

static const char *name_of(td_target to)
{
    return td_dtypes[td_target_dtype(to)].name;
}

static uint64_t rows_in(size_t bytes, td_target to)
{
    return td_max(bytes / TD_TARGET_BYTES(to) / WIDTH, 1);
}

static void make_conversion(td_sample *s, td_dtype from, td_target to, size_t bytes)
{
    const td_dtype_info *type = &td_dtypes[from];
    size_t blocks = bytes / td_max(type->block_bytes, td_converted_block_bytes(from, to));
    blocks = td_max(blocks, 2) - 1; /* so that the last tile is partial */
    snprintf(s->name, sizeof s->name, "%s to %s", type->name, name_of(to));
    s->task = (td_task){{TD_WORK_CONVERT, from, to, .values = blocks * type->block_elements},
                        .src = s->source};
}

static void make_decode(td_sample *s, size_t index, td_target to, size_t bytes)
{
    uint64_t rows = rows_in(bytes, to);
    td_quant_layout *layout = &s->input.layout;
    *layout = layouts[index].layout;
    layout->rows = layout->matrix_rows = TOP + rows;
    layout->columns = TD_SAMPLE_COLUMNS;
    for (td_plane_id id = 0; id < TD_PLANE_COUNT; id++) {
        if (!td_plane_exists(&layout->planes[id]))
            continue;
        td_window *window = &s->input.windows[id];
        *window = td_window_for(layout, id, (td_area){0, layout->rows, 0, layout->columns});
        window->data = id == TD_PLANE_GROUP_INDEX ? (uint8_t *)s->groups : s->source + 4 * id;
    }
    for (size_t i = 0; i < TD_SAMPLE_COLUMNS; i++)
        s->groups[i] = (uint32_t)(s->source[2 * i] % td_groups_in_row(layout));
    snprintf(s->name, sizeof s->name, "%s to %s", layouts[index].name, name_of(to));
    s->task = (td_task){{TD_WORK_DECODE, .to = to, .values = rows * WIDTH},
                        .input = &s->input,
                        .area = {TOP, TOP + rows, LEFT, TD_SAMPLE_COLUMNS}};
}

static void make_merge(td_sample *s, uint32_t rank, td_target to, size_t bytes)
{
    uint64_t rows = rows_in(bytes, to), columns = WIDTH - 1;
    const float *factors = (const float *)(const void *)s->source;
    snprintf(s->name, sizeof s->name, "merge of rank %u into %s", rank, name_of(to));
    s->task = (td_task){{TD_WORK_MERGE, .to = to, rank, rows * columns},
                        .tile = {NULL, WIDTH * TD_TARGET_BYTES(to), rows, columns, rank,
                                 factors + 1, factors, LEFT, 0.3f}};
}

bool td_sample_next(td_sample *sample, size_t *number, const uint8_t *source, size_t bytes)
{
    const size_t decodes = TD_DTYPE_COUNT, merges = decodes + TD_COUNT(layouts);
    sample->source = source;
    while (*number < (merges + TD_COUNT(ranks)) * TD_TARGET_COUNT) {
        size_t index = *number / TD_TARGET_COUNT;
        td_target to = (td_target)((*number)++ % TD_TARGET_COUNT);
        if (index < decodes && td_can_convert((td_dtype)index, to))
            make_conversion(sample, (td_dtype)index, to, bytes);
        else if (index >= decodes && index < merges && to <= TD_TO_F64)
            make_decode(sample, index - decodes, to, bytes);
        else if (index >= merges && to <= TD_TO_BF16)
            make_merge(sample, ranks[index - merges], to, bytes);
        else
            continue;
        return true;
    }
    return false;
}

/* ---- Running them ---- */

size_t td_task_output_bytes(const td_task *task)
{
    return task->work.kind == TD_WORK_MERGE ? task->tile.rows * task->tile.pitch
                                            : task->work.values * TD_TARGET_BYTES(task->work.to);
}

td_task td_sample_task(const td_sample *sample, uint8_t *dst)
{
    td_task task = sample->task;
    if (task.work.kind == TD_WORK_MERGE)
        task.tile.values = memcpy(dst, sample->source, td_task_output_bytes(&task));
    else
        task.dst = dst;
    return task;
}

void td_task_run(const td_task *task, const td_kernels *kernels)
{
    const td_workload *work = &task->work;
    if (work->kind == TD_WORK_MERGE) {
        kernels->add_lora[work->to](&task->tile);
    } else if (work->kind == TD_WORK_CONVERT) {
        kernels->convert[work->from][work->to](task->dst, task->src,
                                               work->values / td_dtypes[work->from].block_elements);
    } else {
        size_t width = task->area.right - task->area.left;
        for (uint64_t i = 0; i < task->area.bottom - task->area.top; i++)
            td_quant_decode(task->dst + i * width * TD_TARGET_BYTES(work->to), kernels, task->input,
                            work->to, task->area.top + i, task->area.left, width);
    }
}
