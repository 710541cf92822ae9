/* The pickle machine: a stack, marks into it, and a memo. Opcodes are as in Python's pickletools.
 */
#include "core/formats/pytorch/pickle.h"

#include <math.h>

#include "core/base/util.h"
#include "core/formats/limits.h"
#include "core/formats/pytorch/opcodes.h"
#include "kernels/number.h"

enum { MAX_MEMORY = 256 << 20, MAX_PROTOCOL = 5, MAX_LINE_BYTES = 1024, MAX_MEMO_GAP = 1024 };

/* Like a cursor, it keeps its first error, and returns None from then on. */
typedef struct machine {
    td_pickles *pickles;
    td_cursor *in;
    uint64_t start;
    td_buffer stack, memo; /* td_py */
    td_buffer marks;       /* size_t: the stack's height at each */
    td_error error;
} machine;

static const td_py none = {.kind = TD_PY_NONE};

static void fail(machine *m, const char *what)
{
    if (m->error.code == TD_OK)
        m->error.code = td_fail(&m->error, TD_INVALID_MODEL,
                                "its pickle %s at byte %" PRIu64 TD_CORRUPT, what, td_tell(m->in));
}

static bool fits_budget(machine *m, uint64_t bytes)
{
    uint64_t used = m->pickles->arena_bytes + m->pickles->persistent_ids.length + m->stack.length +
                    m->memo.length + m->marks.length;
    if (m->error.code == TD_OK && used + bytes > MAX_MEMORY)
        m->error.code = td_fail_limit(&m->error, "bytes of memory for a pickle", MAX_MEMORY);
    return m->error.code == TD_OK;
}

static void *allocate(machine *m, size_t bytes)
{
    if (!fits_budget(m, bytes))
        return NULL;
    m->pickles->arena_bytes += td_ceil_div(bytes, 8) * 8;
    void *memory = td_arena_alloc(&m->pickles->arena, bytes);
    if (!memory)
        td_fail_memory(&m->error);
    return memory;
}

static void append(machine *m, td_buffer *buffer, const void *item, size_t size)
{
    if (fits_budget(m, size))
        td_buffer_append(buffer, item, size);
    if (buffer->failed)
        td_fail_memory(&m->error);
}

/* ---- The stack ---- */

static size_t height(const machine *m)
{
    return TD_ITEM_COUNT(&m->stack, td_py);
}

static size_t last_mark(const machine *m)
{
    size_t marks = TD_ITEM_COUNT(&m->marks, size_t);
    return marks ? TD_ITEMS(&m->marks, size_t)[marks - 1] : 0;
}

static void push(machine *m, td_py value)
{
    append(m, &m->stack, &value, sizeof value);
}

/* Whether the stack holds that many values above its last mark. */
static bool holds(machine *m, size_t count)
{
    if (height(m) - last_mark(m) < count)
        fail(m, "takes from an empty stack");
    return m->error.code == TD_OK;
}

static td_py top(machine *m)
{
    return holds(m, 1) ? TD_ITEMS(&m->stack, td_py)[height(m) - 1] : none;
}

static void drop(machine *m, size_t count)
{
    if (holds(m, count))
        td_buffer_truncate(&m->stack, m->stack.length - count * sizeof(td_py));
}

static td_py pop(machine *m)
{
    td_py value = top(m);
    drop(m, 1);
    return value;
}

/* Removes the last mark, and returns how many values lie above it. */
static size_t pop_mark(machine *m)
{
    size_t count = height(m) - last_mark(m);
    if (m->marks.length)
        td_buffer_truncate(&m->marks, m->marks.length - sizeof(size_t));
    else
        fail(m, "lacks a mark");
    return count;
}

/* ---- Atoms ---- */

static td_py integer(int64_t value)
{
    return (td_py){TD_PY_INT, .integer = value};
}

static td_py read_long(machine *m, uint32_t length)
{
    const uint8_t *bytes = td_take_bytes(m->in, length);
    if (!bytes || !length)
        return integer(0);
    int64_t value = bytes[length - 1] - (bytes[length - 1] & 0x80 ? 256 : 0);
    double nearest = (double)value;
    bool fits = true;
    for (size_t i = length - 1; i-- > 0;) {
        nearest = nearest * 256 + bytes[i];
        fits = fits && !__builtin_mul_overflow(value, 256, &value) &&
               !__builtin_add_overflow(value, bytes[i], &value);
    }
    return fits ? integer(value) : (td_py){TD_PY_FLOAT, .real = nearest};
}

static td_py join(machine *m, td_py_kind kind, td_text first, const char *between, td_text second)
{
    size_t middle = first.length + strlen(between), length = middle + second.length;
    char *text = allocate(m, length + 1);
    if (!text)
        return none;
    memcpy(text, first.data, first.length);
    memcpy(text + first.length, between, middle - first.length);
    memcpy(text + middle, second.data, second.length);
    return (td_py){kind, (uint32_t)length, .text = text};
}

static td_py read_text(machine *m, td_py_kind kind, uint64_t length)
{
    enum { MAX_KEPT_BYTES = 16 << 20 }; /* more is the data of an array, which is not served */
    if (length > MAX_KEPT_BYTES) {
        td_skip(m->in, length);
        return none;
    }
    const char *bytes = td_take_bytes(m->in, length);
    return bytes ? join(m, kind, (td_text){bytes, length}, "", td_text_of("")) : none;
}

static td_text read_line(machine *m)
{
    td_text ahead = td_cursor_peek(m->in, MAX_LINE_BYTES);
    const char *end = memchr(ahead.data, '\n', td_min(ahead.length, MAX_LINE_BYTES));
    if (!end && ahead.length >= MAX_LINE_BYTES) {
        fail(m, "has an endless name");
        return td_text_of("");
    }
    td_py line = read_text(m, TD_PY_TEXT, end ? (size_t)(end - ahead.data) : ahead.length);
    td_skip(m->in, 1);
    return td_py_text(line);
}

/* Protocol 1 writes booleans and large integers as text, and so did Python 2 in any protocol. */
static td_py read_decimal(machine *m)
{
    td_text line = read_line(m);
    if (td_text_is(line, "00") || td_text_is(line, "01"))
        return (td_py){TD_PY_BOOL, .integer = line.data[1] == '1'};
    line.length -= line.length && line.data[line.length - 1] == 'L';
    int64_t value;
    return td_parse_i64(&value, line) ? integer(value) : (td_py){TD_PY_FLOAT, .real = NAN};
}

static td_py read_float(machine *m)
{
    uint64_t bits = __builtin_bswap64(td_take_u64(m->in));
    return (td_py){TD_PY_FLOAT, .real = td_load_f64(&bits)};
}

static td_py read_global(machine *m)
{
    td_text module = read_line(m);
    return join(m, TD_PY_GLOBAL, module, ".", read_line(m));
}

static td_py pop_global(machine *m)
{
    td_text name = td_py_text(pop(m)), module = td_py_text(pop(m));
    if (name.length + module.length > 2 * MAX_LINE_BYTES)
        fail(m, "has an endless name");
    return join(m, TD_PY_GLOBAL, module, ".", name);
}

/* ---- Containers and objects ---- */

static td_py node_of_size(machine *m, td_py_kind kind, size_t bytes)
{
    td_py_node *node = allocate(m, bytes);
    return node ? (td_py){kind, .node = node} : none;
}

static td_py new_node(machine *m, td_py_kind kind)
{
    return node_of_size(m, kind, sizeof(td_py_node));
}

/* Moves the top `count` values to the end of a run. */
static void move_to(machine *m, td_py_run *run, size_t count)
{
    if (!count || !holds(m, count))
        return;
    if (run->count + count > run->capacity) {
        size_t capacity = td_max(run->count + count, 2 * (size_t)run->capacity);
        td_py *values = allocate(m, capacity * sizeof *values);
        if (!values)
            return;
        if (run->count)
            memcpy(values, run->values, run->count * sizeof *values);
        *run = (td_py_run){values, run->count, (uint32_t)capacity};
    }
    memcpy(run->values + run->count, TD_ITEMS(&m->stack, td_py) + height(m) - count,
           count * sizeof(td_py));
    run->count += (uint32_t)count;
    drop(m, count);
}

static td_py pop_tuple(machine *m, size_t count)
{
    /* Most nodes are tuples, so they get no room for an object's fields. */
    td_py tuple = node_of_size(m, TD_PY_LIST, offsetof(td_py_node, callable));
    if (tuple.kind == TD_PY_LIST)
        move_to(m, &tuple.node->items, count);
    return tuple;
}

/* Moves the top `count` values into the container below them, as its items or its pairs. */
static void fill(machine *m, td_py_kind kind, size_t count)
{
    if (!holds(m, count + 1))
        return;
    td_py target = TD_ITEMS(&m->stack, td_py)[height(m) - count - 1];
    if ((target.kind != kind && target.kind != TD_PY_OBJECT) || (kind == TD_PY_DICT && count % 2))
        fail(m, "fills something that is no container");
    else
        move_to(m, kind == TD_PY_DICT ? &target.node->pairs : &target.node->items, count);
}

static void call(machine *m, td_py callable, td_py arguments)
{
    /* A distributed checkpoint has three of these for each piece, so they get no object. */
    if (td_text_is(td_py_text(callable), "torch.Size") &&
        td_py_item(arguments, 0).kind == TD_PY_LIST) {
        push(m, td_py_item(arguments, 0));
        return;
    }
    td_py object = new_node(m, TD_PY_OBJECT);
    if (object.kind != TD_PY_OBJECT)
        return;
    object.node->callable = callable;
    push(m, object);
    if (!td_text_is(td_py_text(callable), "collections.OrderedDict")) {
        object.node->arguments = arguments;
        return;
    }
    /* Python 2 passed the pairs as an argument, where Python 3 sets them afterwards. */
    td_py pairs = td_py_item(arguments, 0);
    for (size_t i = 0; i < td_py_count(pairs); i++) {
        push(m, td_py_item(td_py_item(pairs, i), 0));
        push(m, td_py_item(td_py_item(pairs, i), 1));
    }
    fill(m, TD_PY_DICT, 2 * td_py_count(pairs));
}

static void call_top(machine *m, td_py arguments)
{
    call(m, pop(m), arguments);
}

static void build(machine *m)
{
    td_py state = pop(m), target = top(m);
    if (target.kind >= TD_PY_OBJECT)
        target.node->state = state;
}

/* The keywords count as the object's state, unless it is given one. */
static void call_with_keywords(machine *m)
{
    td_py keywords = pop(m);
    call_top(m, pop(m));
    push(m, keywords);
    build(m);
}

/* Python 2's old-style instances: the class lies above the mark, under its arguments. */
static void call_marked(machine *m)
{
    size_t count = pop_mark(m);
    if (count)
        call_top(m, pop_tuple(m, count - 1));
    else
        fail(m, "takes from an empty stack");
}

static void refer_outside(machine *m)
{
    td_py id = pop(m), reference = new_node(m, TD_PY_PERSISTENT);
    if (reference.kind == TD_PY_PERSISTENT && id.kind == TD_PY_LIST)
        reference.node->items = id.node->items;
    append(m, &m->pickles->persistent_ids, &reference, sizeof reference);
    push(m, reference);
}

/* ---- The memo ---- */

static void put(machine *m, size_t index)
{
    td_py value = top(m);
    if (index > td_tell(m->in) - m->start + MAX_MEMO_GAP)
        fail(m, "has an impossible memo index");
    while (m->error.code == TD_OK && index >= TD_ITEM_COUNT(&m->memo, td_py))
        append(m, &m->memo, &none, sizeof none);
    if (m->error.code == TD_OK)
        TD_ITEMS(&m->memo, td_py)[index] = value;
}

static void get(machine *m, size_t index)
{
    if (index < TD_ITEM_COUNT(&m->memo, td_py))
        push(m, TD_ITEMS(&m->memo, td_py)[index]);
    else
        fail(m, "recalls a value that it never stored");
}

/* ---- The machine ---- */

static void fail_opcode(machine *m, uint8_t opcode)
{
    m->error.code = td_fail(&m->error, TD_INVALID_MODEL,
                            "its pickle has the unknown opcode 0x%02X at byte %" PRIu64
                            ": protocols 1 to 5 are read; download the file again, or save it "
                            "with torch.save's default pickle_protocol",
                            opcode, td_tell(m->in) - 1);
}

static void step(machine *m, uint8_t opcode)
{
    td_cursor *in = m->in;
    // clang-format off
    switch (opcode) {
    case PROTO:            if (td_take_u8(in) > MAX_PROTOCOL) fail_opcode(m, opcode); break;
    case FRAME:            td_skip(in, 8); break;
    case MARK:             append(m, &m->marks, &(size_t){height(m)}, sizeof(size_t)); break;
    case POP:              drop(m, 1); break;
    case POP_MARK:         drop(m, pop_mark(m)); break;
    case DUP:              push(m, top(m)); break;

    case NONE:             push(m, none); break;
    case NEWTRUE:
    case NEWFALSE:         push(m, (td_py){TD_PY_BOOL, .integer = opcode == NEWTRUE}); break;
    case BININT1:          push(m, integer(td_take_u8(in))); break;
    case BININT2:          push(m, integer(td_take_u16(in))); break;
    case BININT:           push(m, integer((int32_t)td_take_u32(in))); break;
    case LONG1:            push(m, read_long(m, td_take_u8(in))); break;
    case LONG4:            push(m, read_long(m, td_take_u32(in))); break;
    case INT:
    case LONG:             push(m, read_decimal(m)); break;
    case BINFLOAT:         push(m, read_float(m)); break;
    case SHORT_BINSTRING:
    case SHORT_BINUNICODE: push(m, read_text(m, TD_PY_TEXT, td_take_u8(in))); break;
    case BINSTRING:
    case BINUNICODE:       push(m, read_text(m, TD_PY_TEXT, td_take_u32(in))); break;
    case BINUNICODE8:      push(m, read_text(m, TD_PY_TEXT, td_take_u64(in))); break;
    case SHORT_BINBYTES:   push(m, read_text(m, TD_PY_BYTES, td_take_u8(in))); break;
    case BINBYTES:         push(m, read_text(m, TD_PY_BYTES, td_take_u32(in))); break;
    case BINBYTES8:
    case BYTEARRAY8:       push(m, read_text(m, TD_PY_BYTES, td_take_u64(in))); break;

    case EMPTY_TUPLE:      push(m, pop_tuple(m, 0)); break;
    case EMPTY_LIST:
    case EMPTY_SET:        push(m, new_node(m, TD_PY_LIST)); break;
    case EMPTY_DICT:       push(m, new_node(m, TD_PY_DICT)); break;
    case TUPLE1:
    case TUPLE2:
    case TUPLE3:           push(m, pop_tuple(m, 1u + opcode - TUPLE1)); break;
    case TUPLE:
    case LIST:
    case FROZENSET:        push(m, pop_tuple(m, pop_mark(m))); break;
    case APPEND:           fill(m, TD_PY_LIST, 1); break;
    case APPENDS:
    case ADDITEMS:         fill(m, TD_PY_LIST, pop_mark(m)); break;
    case SETITEM:          fill(m, TD_PY_DICT, 2); break;
    case SETITEMS:         fill(m, TD_PY_DICT, pop_mark(m)); break;

    case BINPUT:           put(m, td_take_u8(in)); break;
    case LONG_BINPUT:      put(m, td_take_u32(in)); break;
    case MEMOIZE:          put(m, TD_ITEM_COUNT(&m->memo, td_py)); break;
    case BINGET:           get(m, td_take_u8(in)); break;
    case LONG_BINGET:      get(m, td_take_u32(in)); break;

    case GLOBAL:           push(m, read_global(m)); break;
    case STACK_GLOBAL:     push(m, pop_global(m)); break;
    case REDUCE:
    case NEWOBJ:           call_top(m, pop(m)); break;
    case NEWOBJ_EX:        call_with_keywords(m); break;
    case OBJ:              call_marked(m); break;
    case BUILD:            build(m); break;
    case BINPERSID:        refer_outside(m); break;
    default:               fail_opcode(m, opcode);
    }
    // clang-format on
}

static td_status run(td_py *root, machine *m, td_error *err)
{
    for (uint8_t opcode; m->error.code == TD_OK && (opcode = td_take_u8(m->in)) != STOP;) {
        if (td_tell(m->in) - m->start > TD_MAX_HEADER_BYTES)
            return td_fail_limit(err, "bytes in a pickle", TD_MAX_HEADER_BYTES);
        m->pickles->opcodes++;
        step(m, opcode);
    }
    *root = pop(m);
    TD_TRY(td_cursor_check(m->in, err));
    return m->error.code == TD_OK ? TD_OK : (*err = m->error).code;
}

td_status td_pickle_read(td_py *root, td_pickles *pickles, td_cursor *in, td_error *err)
{
    machine m = {.pickles = pickles, .in = in, .start = td_tell(in)};
    td_status status = run(root, &m, err);
    td_buffer_free(&m.stack);
    td_buffer_free(&m.memo);
    td_buffer_free(&m.marks);
    return status;
}

void td_pickles_free(td_pickles *pickles)
{
    td_arena_free(&pickles->arena);
    td_buffer_free(&pickles->persistent_ids);
}
