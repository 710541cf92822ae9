/* A checkpoint's metadata is whatever its dicts and lists hold besides tensors, under names that
 * are made as the tensors' are. */
#include "core/base/util.h"
#include "core/formats/limits.h"
#include "core/formats/pytorch/checkpoint.h"
#include "core/formats/pytorch/tree.h"
#include "kernels/number.h"

enum { MAX_SCALAR_BYTES = 8 };

typedef struct reporter {
    td_meta *out;
    td_tree tree;
    td_buffer text;
    size_t depth;
} reporter;

/* Returns how many there are, or 0 for too many. Protocol 2 spells bytes as Latin-1 text. */
static size_t read_scalar_bytes(uint8_t dst[MAX_SCALAR_BYTES], td_py value)
{
    bool spelled = strcmp(td_py_maker(value), "_codecs.encode") == 0;
    td_text text = td_py_text(spelled ? td_py_argument(value, 0) : value);
    size_t count = 0;
    for (size_t i = 0; i < text.length; i++) {
        if (count == MAX_SCALAR_BYTES)
            return 0;
        uint8_t byte = (uint8_t)text.data[i];
        if (spelled && byte >= 0x80)
            byte = (uint8_t)(byte << 6 | (text.data[++i] & 0x3F));
        dst[count++] = byte;
    }
    return count;
}

/* Losses and scores are often NumPy scalars: scalar(dtype("f8"), bytes). */
static bool report_numpy_scalar(td_meta *out, td_py value)
{
    td_py dtype = td_py_argument(value, 0);
    if (!td_ends_with(td_py_maker(value), ".multiarray.scalar") || dtype.kind != TD_PY_OBJECT ||
        td_text_is(td_py_text(td_py_item(dtype.node->state, 1)), ">"))
        return false;
    uint8_t bytes[MAX_SCALAR_BYTES] = {0};
    size_t size = read_scalar_bytes(bytes, td_py_argument(value, 1)), spare = 64 - 8 * size;
    char kind = td_py_text(td_py_argument(dtype, 0)).data[0];
    uint64_t bits = td_load_u64(bytes);
    if (kind == 'f' && (size == 4 || size == 8))
        td_meta_float(out, size == 4 ? (double)td_float_of((uint32_t)bits) : td_load_f64(bytes));
    else if (kind == 'i' && size)
        td_meta_int(out, (int64_t)(bits << spare) >> spare);
    else if (kind == 'u' && size)
        td_meta_uint(out, bits);
    else if (kind == 'b' && size)
        td_meta_bool(out, bits != 0);
    else
        return false;
    return true;
}

static td_status report_value(reporter *r, td_py value, td_error *err);

static td_status report_list(reporter *r, td_py list, td_error *err)
{
    td_meta_begin_list(r->out);
    for (size_t i = 0; i < td_py_count(list); i++)
        TD_TRY(report_value(r, td_py_item(list, i), err));
    td_meta_end(r->out);
    return TD_OK;
}

static td_status report_map(reporter *r, td_py_run pairs, td_error *err)
{
    td_meta_begin_map(r->out);
    for (size_t i = 0; i < pairs.count; i += 2) {
        td_buffer_truncate(&r->text, 0);
        td_append_key(&r->text, pairs.values[i], i / 2);
        td_meta_key(r->out, r->text.data, r->text.length);
        TD_TRY(report_value(r, pairs.values[i + 1], err));
    }
    td_meta_end(r->out);
    return TD_OK;
}

static td_status report_node(reporter *r, td_py value, td_error *err)
{
    const td_py_node *node = value.node;
    if (value.kind == TD_PY_DICT || node->pairs.count ||
        strcmp(td_py_maker(value), "collections.OrderedDict") == 0)
        return report_map(r, node->pairs, err);
    if (value.kind == TD_PY_LIST || node->items.count)
        return report_list(r, value, err);
    if (td_py_pairs(node->state).count)
        return report_map(r, td_py_pairs(node->state), err);
    if (td_py_count(node->arguments) == 1) /* a set, an enum, a device, a torch.Size */
        return report_value(r, td_py_argument(value, 0), err);
    if (report_numpy_scalar(r->out, value))
        return TD_OK;
    td_buffer_truncate(&r->text, 0);
    td_buffer_printf(&r->text, "<%.200s>", td_py_maker(value));
    td_meta_text(r->out, r->text.data, r->text.length);
    return TD_OK;
}

static void report_atom(td_meta *out, td_py value)
{
    if (value.kind == TD_PY_BOOL)
        td_meta_bool(out, value.integer != 0);
    else if (value.kind == TD_PY_INT)
        td_meta_int(out, value.integer);
    else if (value.kind == TD_PY_FLOAT)
        td_meta_float(out, value.real);
    else if (td_py_has_text(value))
        td_meta_text(out, value.text, value.length);
    else
        td_meta_null(out);
}

/* A way back into a container that is being reported becomes null. */
static td_status report_value(reporter *r, td_py value, td_error *err)
{
    TD_TRY(td_tree_step(&r->tree, err));
    if (!td_py_has_node(value) || value.node->entered) {
        report_atom(r->out, value);
        return TD_OK;
    }
    if (r->depth == TD_MAX_NESTING)
        return td_fail_limit(err, "levels of nesting", TD_MAX_NESTING);
    value.node->entered = true;
    r->depth++;
    TD_TRY(report_node(r, value, err));
    r->depth--;
    value.node->entered = false;
    return td_buffer_check(&r->text, err);
}

static td_status report(td_tree *tree, td_text name, td_py value, td_error *err)
{
    reporter *r = tree->context;
    if (!name.data)
        return TD_OK;
    td_meta_key(r->out, name.data, td_min(name.length, TD_MAX_NAME_BYTES));
    return report_value(r, value, err);
}

td_status td_checkpoint_report_metadata(td_meta *out, td_checkpoint *checkpoint, td_error *err)
{
    reporter r = {.out = out, .tree.context = &r};
    TD_TRY(td_tree_walk(&r.tree, &checkpoint->pickles, NULL, checkpoint->root, err));
    r.tree.on_plain = report;
    td_status status = td_tree_walk(&r.tree, &checkpoint->pickles, NULL, checkpoint->root, err);
    td_buffer_free(&r.text);
    return status;
}
