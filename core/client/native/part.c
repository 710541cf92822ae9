#include "core/client/native/part.h"

#include <string.h>

#include "core/client/native/launch.h"

enum { CACHE_LINE = 64 };

static td_kernels kernels;

__attribute__((constructor)) static void choose_kernels(void)
{
#if defined(__x86_64__)
    __builtin_cpu_init(); /* its own constructor may not have run yet */
#endif
    td_kernels_init(&kernels, td_isa_available());
}

int td_enum_value(const char *kind, const char *name)
{
    if (strcmp(kind, "dtype") == 0)
        return td_dtype_by_name(name) ? (int)td_dtype_by_name(name) : -1;
    const char *const *names = strcmp(kind, "plane") == 0     ? td_plane_names
                               : strcmp(kind, "packing") == 0 ? td_packing_names
                                                              : td_last_step_names;
    for (int value = 0; names[value]; value++)
        if (strcmp(names[value], name) == 0)
            return value;
    return -1;
}

size_t td_library_fact(const char *name)
{
    return strcmp(name, "recipe") == 0 ? sizeof(td_recipe)
           : strcmp(name, "part") == 0 ? sizeof(td_part)
                                       : TD_CONVERTER_VERSION;
}

/* ---- Checking ---- */

const char *td_recipe_check(const td_recipe *recipe, td_dtype to)
{
    const td_quant_layout *layout = &recipe->layout;
    td_target target = td_target_of(to);
    if ((unsigned)recipe->dtype >= TD_DTYPE_COUNT || target == TD_TARGET_COUNT ||
        !td_can_convert(recipe->dtype ? recipe->dtype : TD_F32, target))
        return "there is no such conversion";
    if (!recipe->dtype)
        return td_quant_check(layout, recipe->plane_bytes);
    if (!layout->rows || !layout->columns || layout->rows > TD_MAX_LAYOUT_VALUES / layout->columns)
        return "the tensor is empty or impossibly large";
    return layout->columns % td_dtypes[recipe->dtype].block_elements ? "a row ends inside a block"
                                                                     : NULL;
}

const char *td_part_check(const td_part *part, const td_recipe *recipe, const uint8_t *buffer)
{
    size_t count = part->boxes[TD_PLANE_GROUP_INDEX].width / 4;
    return !count || td_groups_exist(&recipe->layout, buffer + part->offsets[TD_PLANE_GROUP_INDEX],
                                     count)
               ? NULL
               : "its group index names a group that does not exist";
}

/* ---- Planning ---- */

static uint64_t round_up(uint64_t count, uint64_t unit)
{
    return (count + unit - 1) / unit * unit;
}

static uint64_t room_for(td_box box, uint64_t pitch)
{
    return round_up(box.height * pitch + TD_WINDOW_PADDING, CACHE_LINE);
}

/* For a words_transposed plane. Lines a power of two apart would compete for one set of the cache.
 */
static td_window turned_window(const td_quant_layout *layout, td_plane_id id, td_area area)
{
    td_window window = td_window_for(layout, id, area);
    window.pitch += window.pitch % (8 * CACHE_LINE) ? 0 : CACHE_LINE;
    return window;
}

static void plan_blocks(td_part *part, const td_dtype_info *type)
{
    td_area *area = &part->area;
    area->left -= area->left % type->block_elements;
    area->right = round_up(area->right, type->block_elements);
    td_box *box = &part->boxes[TD_PLANE_CODES];
    *box = (td_box){area->top, area->bottom - area->top,
                    area->left / type->block_elements * type->block_bytes,
                    (area->right - area->left) / type->block_elements * type->block_bytes};
    part->stored_end = part->buffer_bytes = room_for(*box, box->width);
}

static void plan_planes(td_part *part, const td_quant_layout *layout)
{
    for (td_plane_id id = 0; id < TD_PLANE_COUNT; id++) {
        const td_plane *plane = &layout->planes[id];
        if (!td_plane_exists(plane))
            continue;
        td_window window = turned_window(layout, id, part->area);
        part->boxes[id] = td_stored_box(plane, window.box);
        part->offsets[id] = part->stored_end;
        part->stored_end += room_for(window.box, window.box.width);
        part->buffer_bytes += plane->words_transposed ? room_for(window.box, window.pitch) : 0;
    }
    part->buffer_bytes += part->stored_end;
}

const char *td_part_plan(td_part *part, const td_recipe *recipe)
{
    td_area area = part->area;
    if (area.top >= area.bottom || area.bottom > recipe->layout.rows || area.left >= area.right ||
        area.right > recipe->layout.columns)
        return "the part is empty, or outside the tensor";
    *part = (td_part){.area = area};
    if (recipe->dtype)
        plan_blocks(part, &td_dtypes[recipe->dtype]);
    else
        plan_planes(part, &recipe->layout);
    return NULL;
}

/* ---- Decoding ---- */

static void open_windows(td_quant_input *input, const td_part *part, uint8_t *buffer)
{
    uint8_t *room = buffer + part->stored_end;
    for (td_plane_id id = 0; id < TD_PLANE_COUNT; id++) {
        td_box stored = part->boxes[id];
        td_window *window = &input->windows[id];
        if (input->layout.planes[id].words_transposed) {
            *window = turned_window(&input->layout, id, part->area);
            kernels.quant.transpose(room, window->pitch, buffer + part->offsets[id], stored.width,
                                    stored.height, stored.width / 4);
            window->data = room;
            room += room_for(window->box, window->pitch);
        } else {
            *window = (td_window){part->area, stored, buffer + part->offsets[id], stored.width};
        }
    }
}

void td_part_decode(uint8_t *dst, const td_part *part, const td_recipe *recipe, td_dtype to,
                    uint8_t *buffer)
{
    td_area area = part->area;
    td_target target = td_target_of(to);
    size_t width = area.right - area.left;
    if (recipe->dtype) {
        size_t blocks = (area.bottom - area.top) * width / td_dtypes[recipe->dtype].block_elements;
        kernels.convert[recipe->dtype][target](dst, buffer, blocks);
        return;
    }
    td_quant_input input = {.layout = recipe->layout};
    open_windows(&input, part, buffer);
    for (uint64_t row = area.top; row < area.bottom; row++, dst += width * TD_TARGET_BYTES(target))
        td_quant_decode(dst, &kernels, &input, target, row, area.left, width);
}

static td_area_job area_job(uint8_t *dst, const td_part *part, const td_quant_layout *layout,
                            td_target to, const uint8_t *buffer)
{
    td_area_job job = {.dst = dst, .layout = *layout, .area = part->area, .to = to};
    for (td_plane_id id = 0; id < TD_PLANE_COUNT; id++)
        td_area_job_place(&job, id, part->boxes[id], buffer + part->offsets[id],
                          part->boxes[id].width);
    return job;
}

const char *td_part_launch(uint8_t *dst, const td_part *part, const td_recipe *recipe, td_dtype to,
                           const uint8_t *buffer, int ordinal, void *stream)
{
    td_area area = part->area;
    uint64_t elements = (area.bottom - area.top) * (area.right - area.left);
    if (elements > INT32_MAX)
        return "the part is too large for one launch";
    if (!recipe->dtype)
        return td_launch_area(area_job(dst, part, &recipe->layout, td_target_of(to), buffer),
                              ordinal, stream);
    td_cuda_job job = {dst, buffer, recipe->dtype, td_target_of(to), (uint32_t)elements};
    return td_launch_blocks(job, ordinal, stream);
}
