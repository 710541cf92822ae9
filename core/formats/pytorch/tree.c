#include "core/formats/pytorch/tree.h"

#include "core/base/util.h"
#include "core/formats/limits.h"
#include "core/formats/pytorch/types.h"

/* A state_dict has about 25 opcodes a tensor, so this lets a pickle refer to it 50 times. */
enum { FREE_STEPS = 1 << 16, STEPS_PER_OPCODE = 8, MAX_STEPS = 1 << 25 };

static const td_py none = {.kind = TD_PY_NONE};
static const char rebuild_prefix[] = "torch._utils._rebuild_";

/* Calls that only wrap their first argument. */
static const char *const wrappers[] = {
    "torch.nn.parameter.Parameter", /* in PyTorch 0.4 */
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
    "torch.jit._pickle.restore_type_tag",
    "torch.jit._pickle.build_tensorlist",
    "__builtin__.set",
    "builtins.set",
};

/* The attributes of a torch.nn.Module whose entries its state_dict lifts into the module. */
static const char *const module_slots[] = {"_parameters", "_buffers", "_modules"};

static bool is_among(td_text text, const char *const *list, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (td_text_is(text, list[i]))
            return true;
    return false;
}

void td_append_key(td_buffer *out, td_py key, size_t position)
{
    if (td_py_has_text(key)) /* one byte more than a name may have, so that it is refused */
        td_buffer_append(out, key.text, td_min(key.length, TD_MAX_NAME_BYTES + 1));
    else if (key.kind == TD_PY_INT)
        td_buffer_printf(out, "%" PRId64, key.integer);
    else if (key.kind == TD_PY_BOOL || key.kind == TD_PY_NONE)
        td_buffer_puts(out, key.kind == TD_PY_NONE ? "None" : key.integer ? "True" : "False");
    else if (key.kind == TD_PY_FLOAT)
        td_buffer_printf(out, "%.15g", key.real);
    else
        td_buffer_printf(out, "#%zu", position);
}

td_status td_tree_step(td_tree *tree, td_error *err)
{
    if (++tree->steps > tree->max_steps)
        return td_fail_limit(err, "values, once shared containers are unfolded", tree->max_steps);
    return TD_OK;
}

static td_text name_of(const td_tree *t)
{
    return t->keys ? td_text_in(&t->name) : (td_text){NULL, 0};
}

static td_status visit(td_tree *t, td_py value, td_error *err);

static td_status visit_child(td_tree *t, td_py key, size_t position, td_py value, td_error *err)
{
    if (!td_py_has_node(value) && !t->on_plain)
        return td_tree_step(t, err);
    size_t length = t->name.length;
    if (t->keys++)
        td_buffer_puts(&t->name, ".");
    td_append_key(&t->name, key, position);
    TD_TRY(td_buffer_check(&t->name, err));
    TD_TRY(visit(t, value, err));
    t->keys--;
    td_buffer_truncate(&t->name, length);
    return TD_OK;
}

static td_status visit_items(td_tree *t, td_py list, td_error *err)
{
    for (size_t i = 0; i < td_py_count(list); i++)
        TD_TRY(
            visit_child(t, (td_py){TD_PY_INT, .integer = (int64_t)i}, i, td_py_item(list, i), err));
    return TD_OK;
}

static bool is_module_slot(td_py key)
{
    return is_among(td_py_text(key), module_slots, TD_COUNT(module_slots));
}

static td_status visit_pairs(td_tree *t, td_py dict, bool are_attributes, td_error *err)
{
    td_py_run pairs = td_py_pairs(dict);
    bool of_module = false;
    for (size_t i = 0; are_attributes && i < pairs.count; i += 2)
        of_module |= is_module_slot(pairs.values[i]);

    for (size_t i = 0; i < pairs.count; i += 2) {
        td_py key = pairs.values[i], value = pairs.values[i + 1];
        if (of_module && td_py_pairs(value).count && is_module_slot(key)) {
            TD_TRY(visit(t, value, err));
            continue;
        }
        t->side_attributes_entered += of_module;
        TD_TRY(visit_child(t, key, i / 2, value, err));
        t->side_attributes_entered -= of_module;
    }
    return TD_OK;
}

/* Visits an object's arguments and state for tensors. Their other values are not metadata. */
static td_status visit_parts(td_tree *t, td_py arguments, td_py state, td_error *err)
{
    static const td_py state_key = {TD_PY_TEXT, sizeof "state" - 1, .text = "state"};
    t->objects_entered++;
    TD_TRY(visit_items(t, arguments, err));
    if (state.kind == TD_PY_DICT || td_py_pairs(state).count)
        TD_TRY(visit_pairs(t, state, true, err));
    else
        TD_TRY(visit_child(t, state_key, 0, state, err));
    t->objects_entered--;
    return TD_OK;
}

static td_status found_tensor(td_tree *t, td_rebuild tensor, td_error *err)
{
    t->tensors++;
    return t->on_tensor ? t->on_tensor(t, name_of(t), tensor, err) : TD_OK;
}

static td_status visit_call(td_tree *t, td_py callable, td_py arguments, td_error *err)
{
    td_text function = td_py_text(callable);
    if (is_among(function, wrappers, TD_COUNT(wrappers))) {
        TD_TRY(visit(t, td_py_item(arguments, 0), err));
        return visit_parts(t, none, td_py_item(arguments, 3), err);
    }
    if (td_starts_with(function.data, rebuild_prefix))
        return found_tensor(t, (td_rebuild){function.data + strlen(rebuild_prefix), arguments},
                            err);
    t->numpy_arrays +=
        td_starts_with(function.data, "numpy.") &&
        (strstr(function.data, "._reconstruct") || strstr(function.data, "._frombuffer"));
    return visit_parts(t, arguments, none, err);
}

static td_status visit_node(td_tree *t, td_py value, td_error *err)
{
    if (value.kind == TD_PY_PERSISTENT)
        return td_is_storage(value) ? found_tensor(t, (td_rebuild){NULL, value}, err) : TD_OK;
    TD_TRY(visit_items(t, value, err));
    TD_TRY(visit_pairs(t, value, false, err));
    if (value.kind != TD_PY_OBJECT)
        return TD_OK;
    /* A subclass of Tensor, or one with attributes: (function, class, arguments, attributes). */
    if (td_starts_with(td_py_maker(value), "torch._tensor._rebuild_from_type")) {
        TD_TRY(visit_call(t, td_py_argument(value, 0), td_py_argument(value, 2), err));
        return visit_parts(t, none, td_py_argument(value, 3), err);
    }
    TD_TRY(visit_call(t, value.node->callable, value.node->arguments, err));
    return visit_parts(t, none, value.node->state, err);
}

/* A container without tensors is walked only once, so sharing can multiply only tensors. A cycle is
 * not followed: everything in it gets a name on the first visit. */
static td_status visit(td_tree *t, td_py value, td_error *err)
{
    TD_TRY(td_tree_step(t, err));
    if (!td_py_has_node(value) || value.node->has_no_tensors)
        return t->on_plain && !t->objects_entered ? t->on_plain(t, name_of(t), value, err) : TD_OK;
    if (value.node->entered)
        return TD_OK;
    /* Modules point at each other and at their own parameters, which have their names already. */
    if (value.node->walked && t->side_attributes_entered) {
        t->tensors++; /* so that its parent is not marked has_no_tensors */
        return TD_OK;
    }
    if (t->depth == TD_MAX_NESTING)
        return td_fail_limit(err, "levels of nesting", TD_MAX_NESTING);

    uint64_t tensors = t->tensors;
    value.node->entered = true;
    t->depth++;
    td_status status = visit_node(t, value, err);
    t->depth--;
    value.node->entered = false;
    value.node->walked = true;
    value.node->has_no_tensors = t->tensors == tensors;
    return status;
}

td_status td_tree_walk(td_tree *tree, const td_pickles *pickles, const char *prefix, td_py root,
                       td_error *err)
{
    tree->steps = 0;
    tree->max_steps = td_min(FREE_STEPS + STEPS_PER_OPCODE * pickles->opcodes, MAX_STEPS);
    tree->keys = prefix != NULL;
    td_buffer_puts(&tree->name, prefix ? prefix : "");
    td_status status = visit(tree, root, err);
    td_buffer_free(&tree->name);
    return status;
}
