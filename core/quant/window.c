#include "core/quant/window.h"

#include "core/base/util.h"
#include "kernels/plain.h"

enum {
    CACHE_LINE = 64,
    BATCH_BYTES = 128 * 1024, /* of lines that are read before they are moved on: within L2 */
    FREE_GAP = 256,           /* reading through a gap costs less than a system call up to */
    CHEAP_GAP = 4096,         /* here, but is worth it only for lines that are much wanted */
    TILE_LINES = 128,
    TILE_CELLS = 4,
    TILE_BYTES = TILE_LINES * TILE_CELLS,
};

/* Bytes [byte, byte + width) of lines [line, line + height). */
typedef struct box {
    uint64_t line, height, byte, width;
} box;

bool td_window_covers(const td_window *window, const td_plane *plane, td_area area)
{
    const td_area *held = &window->area;
    return window->plane == plane && held->top <= area.top && area.bottom <= held->bottom &&
           held->left <= area.left && area.right <= held->right;
}

static box box_of(const td_weight *weight, const td_plane *plane, td_area area)
{
    uint64_t down[] = {td_cell_of_row(weight, plane, area.top),
                       td_cell_of_row(weight, plane, area.bottom - 1)};
    uint64_t across[] = {area.left / plane->column_span, (area.right - 1) / plane->column_span};
    const uint64_t *lines = plane->transposed ? across : down;
    const uint64_t *cells = plane->transposed ? down : across;
    if (plane->packing == TD_PACK_TILES)
        return (box){lines[0] / TILE_LINES, lines[1] / TILE_LINES - lines[0] / TILE_LINES + 1,
                     cells[0] / TILE_CELLS * TILE_BYTES,
                     (cells[1] / TILE_CELLS - cells[0] / TILE_CELLS + 1) * TILE_BYTES};

    uint64_t unit = plane->words_transposed || plane->packing == TD_PACK_AWQ ? 4 : 1;
    uint64_t first = td_bit_of_cell(plane, cells[0]) / (8 * unit) * unit;
    uint64_t end = td_ceil_div(td_bit_of_cell(plane, cells[1]) + plane->bits, 8 * unit) * unit;
    return (box){lines[0], lines[1] - lines[0] + 1, first, end - first};
}

/* Reads a box of the tensor into lines `pitch` apart: its own width, or the file's. */
static td_status read_box(uint8_t *dst, size_t pitch, const td_source *source,
                          const td_tensor *tensor, uint64_t line_bytes, box b, td_error *err)
{
    uint64_t at = tensor->offset + b.line * line_bytes + b.byte;
    if (pitch == line_bytes)
        return td_file_read(dst, source->file, source->fd, at, (b.height - 1) * pitch + b.width,
                            err);
    for (uint64_t i = 0; i < b.height; i++)
        TD_TRY(td_file_read(dst + i * pitch, source->file, source->fd, at + i * line_bytes, b.width,
                            err));
    return TD_OK;
}

static size_t reading_pitch(uint64_t width, uint64_t line_bytes)
{
    uint64_t gap = line_bytes - width;
    return gap <= td_min(FREE_GAP, 16 * width) || gap <= td_min(CHEAP_GAP, 8 * width) ? line_bytes
                                                                                      : width;
}

/* Transposing a few lines at a time, while they are in the cache, leaves each row's words side by
 * side, where they decode like any other's. */
static td_status load_transposed(td_window *window, td_loader *loader, box wanted, td_error *err)
{
    const td_plane *plane = window->plane;
    box stored = {wanted.byte / 4, wanted.width / 4, wanted.line * 4, wanted.height * 4};
    size_t pitch = reading_pitch(stored.width, plane->line_bytes);
    uint64_t batch = td_min(td_max(BATCH_BYTES / pitch / 16, 1) * 16, stored.height);
    TD_TRY(td_scratch_reserve(&loader->lines, batch * pitch, err));
    for (uint64_t done = 0; done < stored.height; done += batch) {
        box part = {stored.line + done, td_min(batch, stored.height - done), stored.byte,
                    stored.width};
        TD_TRY(read_box(loader->lines.data, pitch, loader->source, plane->tensor, plane->line_bytes,
                        part, err));
        loader->kernels->quant.transpose(window->memory.data + 4 * done, window->pitch,
                                         loader->lines.data, pitch, part.height, wanted.height);
    }
    return TD_OK;
}

td_status td_window_load(td_window *window, td_loader *loader, const td_weight *weight,
                         const td_plane *plane, td_area area, td_error *err)
{
    box b = box_of(weight, plane, area);
    *window = (td_window){.weight = weight,
                          .plane = plane,
                          .memory = window->memory,
                          .first_line = b.line,
                          .first_byte = b.byte,
                          .pitch = b.width};
    /* Lines a power of two apart would all compete for one set of the cache. */
    if (plane->words_transposed && b.width % (8 * CACHE_LINE) == 0)
        window->pitch += CACHE_LINE;
    /* A cell is read as a whole word, which may reach past the last. */
    TD_TRY(td_scratch_reserve(&window->memory, b.height * window->pitch + sizeof(uint64_t), err));
    TD_TRY(
        td_source_open_file(loader->source, td_model_file_of(loader->model, plane->tensor), err));
    if (plane->words_transposed)
        TD_TRY(load_transposed(window, loader, b, err));
    else
        TD_TRY(read_box(window->memory.data, b.width, loader->source, plane->tensor,
                        plane->line_bytes * (plane->packing == TD_PACK_TILES ? TILE_LINES : 1), b,
                        err));
    window->area = area;
    return TD_OK;
}

static unsigned awq_shift(uint64_t cell)
{
    return (unsigned)(cell % 2 * 16 + cell % 8 / 2 * 4);
}

static inline uint32_t field_at(const td_window *window, uint64_t line, uint64_t cell)
{
    const td_plane *plane = window->plane;
    uint64_t bit = td_bit_of_cell(plane, cell);
    if (plane->packing == TD_PACK_HIGH_FIRST)
        bit ^= 4;
    else if (plane->packing == TD_PACK_AWQ)
        bit = cell / 8 * 32 + awq_shift(cell);
    return td_load_u32(td_window_at(window, line, bit / 8)) >> bit % 8 & ((1u << plane->bits) - 1);
}

static const uint8_t *tiled_at(const td_window *window, uint64_t line, uint64_t cell)
{
    return td_window_at(window, line / TILE_LINES,
                        cell / TILE_CELLS * TILE_BYTES + line % 32 * 16 +
                            line % TILE_LINES / 32 * 4 + cell % TILE_CELLS);
}

/* For typed cells that do not lie side by side. */
static void gather_cells(float *dst, const td_window *window, td_convert_fn *widen, uint64_t down,
                         uint64_t first, size_t count)
{
    uint8_t cells[256 * sizeof(float) + sizeof(float)];
    size_t size = window->plane->bits / 8;
    for (size_t done = 0, step; done < count; done += step) {
        step = td_min(count - done, 256);
        for (size_t i = 0; i < step; i++)
            memcpy(cells + i * size,
                   window->plane->transposed ? td_window_at(window, first + done + i, down * size)
                                             : tiled_at(window, down, first + done + i),
                   sizeof(float));
        widen((uint8_t *)(dst + done), cells, step);
    }
}

void td_window_cells(float *dst, const td_window *window, const td_loader *loader, uint64_t row,
                     uint64_t first, size_t count)
{
    const td_plane *plane = window->plane;
    uint64_t down = td_cell_of_row(window->weight, plane, row);
    td_dtype dtype = !plane->dtype && plane->bits == 8 ? TD_U8 : plane->dtype;
    td_convert_fn *widen = loader->kernels->convert[dtype][TD_TO_F32];
    if (!dtype && plane->transposed)
        for (size_t i = 0; i < count; i++)
            dst[i] = (float)field_at(window, first + i, down);
    else if (!dtype)
        for (size_t i = 0; i < count; i++)
            dst[i] = (float)field_at(window, down, first + i);
    else if (plane->transposed || plane->packing == TD_PACK_TILES)
        gather_cells(dst, window, widen, down, first, count);
    else
        widen((uint8_t *)dst, td_window_at(window, down, first * plane->bits / 8), count);
}

static float nibble_value(uint32_t code, const float *table)
{
    return table ? table[code] : (float)code;
}

void td_window_codes(float *dst, const td_window *window, const td_loader *loader,
                     const float *table, uint64_t row, uint64_t first, size_t count)
{
    const td_plane *plane = window->plane;
    if (plane->packing == TD_PACK_AWQ_ROWS) {
        loader->kernels->quant.nibble_of_words(dst, td_window_at(window, row / 8, 4 * first), count,
                                               awq_shift(row));
    } else if (plane->bits == 4) {
        size_t odd = first % 2, bytes = (count - odd) / 2;
        if (odd)
            dst[0] = nibble_value(field_at(window, row, first), table);
        loader->kernels->quant.nibbles(dst + odd, td_window_at(window, row, (first + odd) / 2),
                                       bytes, table, plane->packing == TD_PACK_HIGH_FIRST);
        if (odd + 2 * bytes < count)
            dst[count - 1] = nibble_value(field_at(window, row, first + count - 1), table);
    } else {
        td_window_cells(dst, window, loader, row, first, count);
    }
}
