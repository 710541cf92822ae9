/* The input is a recipe from a hostile daemon, an area, and then stored bytes. What passes the
 * checks must decode within buffers of the planned sizes, and as the GPU's kernels do. */
#include <stdlib.h>

#include "core/base/util.h"
#include "core/client/native/part.h"
#include "tests/fuzz/fuzz.h"

enum { MAX_ROWS = 12, MAX_COLUMNS = 5000, MAX_VALUES = 6000 };

typedef struct input {
    const uint8_t *at, *end;
} input;

static uint8_t next_byte(input *in)
{
    return in->at < in->end ? *in->at++ : 0;
}

/* Mostly small, so that mutations often give a recipe that passes. */
static uint64_t next_number(input *in)
{
    uint64_t first = next_byte(in), number = 0;
    if (first < 253)
        return first;
    if (first == 255)
        return TD_WHOLE;
    for (int count = first == 253 ? 2 : 8; count--;)
        number = number << 8 | next_byte(in);
    return number;
}

static void read_plane(td_plane *plane, uint64_t *bytes, input *in)
{
    plane->bits = (unsigned)next_number(in);
    plane->row_span = next_number(in);
    plane->column_span = next_number(in);
    plane->line_bytes = next_number(in);
    plane->dtype = (td_dtype)next_byte(in);
    plane->packing = (td_packing)next_byte(in);
    uint8_t flags = next_byte(in);
    plane->transposed = flags & 1;
    plane->words_transposed = flags & 2;
    *bytes = next_number(in);
}

static td_recipe read_recipe(input *in)
{
    td_recipe recipe = {.dtype = (td_dtype)next_byte(in)};
    td_quant_layout *layout = &recipe.layout;
    layout->rows = next_number(in);
    layout->columns = next_number(in);
    layout->matrix_rows = next_number(in);
    layout->zero_offset = next_byte(in);
    layout->constant = (float)next_byte(in) / 7;
    layout->last_step = (td_last_step)next_byte(in);
    layout->scales_divide = next_byte(in) & 1;
    uint8_t present = next_byte(in);
    for (td_plane_id id = 0; id < TD_PLANE_COUNT; id++)
        if (present >> id & 1)
            read_plane(&layout->planes[id], &recipe.plane_bytes[id], in);
    return recipe;
}

static td_area read_area(input *in, const td_quant_layout *layout)
{
    td_area area = {.top = next_number(in) % layout->rows};
    area.left = next_number(in) % layout->columns;
    area.right = td_min(area.left + 1 + next_number(in) % MAX_COLUMNS, layout->columns);
    uint64_t most = td_min(MAX_ROWS, MAX_VALUES / (area.right - area.left));
    area.bottom = td_min(area.top + 1 + next_number(in) % most, layout->rows);
    return area;
}

/* The rest of the input begins each plane. Most random group indices would be refused. */
static void fill(uint8_t *buffer, const td_part *part, const td_recipe *recipe, input in)
{
    for (size_t i = 0; i < part->stored_end; i++)
        buffer[i] = (uint8_t)(i * 2654435761u >> 13);
    for (uint32_t i = 0; i < part->boxes[TD_PLANE_GROUP_INDEX].width / 4; i++)
        memcpy(buffer + part->offsets[TD_PLANE_GROUP_INDEX] + 4 * (size_t)i,
               &(uint32_t){(uint32_t)(i * 7 % td_groups_in_row(&recipe->layout))}, 4);
    for (td_plane_id id = 0; id < TD_PLANE_COUNT; id++)
        memcpy(buffer + part->offsets[id], in.at,
               td_min((size_t)(in.end - in.at), part->boxes[id].height * part->boxes[id].width));
}

static void require_within_planes(const td_part *part, const td_recipe *recipe)
{
    for (td_plane_id id = 0; id < TD_PLANE_COUNT && !recipe->dtype; id++) {
        td_box box = part->boxes[id];
        uint64_t pitch = td_stored_pitch(&recipe->layout.planes[id]);
        REQUIRE(!box.height || (box.byte + box.width <= pitch &&
                                box.line + box.height <= recipe->plane_bytes[id] / pitch));
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    input in = {data, data + size};
    td_dtype to = (td_dtype)next_byte(&in);
    td_recipe recipe = read_recipe(&in);
    if (td_recipe_check(&recipe, to))
        return 0;
    td_part part = {.area = read_area(&in, &recipe.layout)};
    REQUIRE(!td_part_plan(&part, &recipe) && part.buffer_bytes < 16 << 20);
    require_within_planes(&part, &recipe);

    size_t bytes = (part.area.bottom - part.area.top) * (part.area.right - part.area.left) *
                   td_dtypes[to].block_bytes;
    uint8_t *buffer = malloc(part.buffer_bytes), *cpu = malloc(bytes), *gpu = malloc(bytes);
    REQUIRE(buffer && cpu && gpu);
    fill(buffer, &part, &recipe, in);
    if (!td_part_check(&part, &recipe, buffer) && recipe.dtype != to) {
        td_part_decode(cpu, &part, &recipe, to, buffer);
        REQUIRE(!td_part_launch(gpu, &part, &recipe, to, buffer, 0, NULL));
        REQUIRE(memcmp(cpu, gpu, bytes) == 0);
    }
    free(buffer);
    free(cpu);
    free(gpu);
    return 0;
}
