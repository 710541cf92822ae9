#include "core/arch/module.h"

#include <inttypes.h>
#include <pthread.h>

#include "core/arch/trie.h"
#include "core/base/util.h"

// clang-format off
typedef enum part {
    WEIGHT, QWEIGHT, PACKED_WEIGHT, SCALES, FP4_SCALE, BIASES, ABSMAX, GROUP_INDEX, BIAS, COMPANION,
    DIFF_BIAS, NORM_DIFF, ALPHA, UP_BIAS, MAGNITUDE, DORA_SCALE,
    DIFF, DOWN, UP, DOWN_BY_COLUMN, UP_BY_COLUMN, EMBEDDING_DOWN, EMBEDDING_UP,
    HADA_A, HADA_B, KRON_1, KRON_1A, KRON_1B, KRON_2, KRON_2A, KRON_2B, CORE, MID,
    PART_COUNT
} part;

/* The longest ending wins. */
static const struct ending {
    const char *pattern;
    part part;
    size_t kept; /* letters that stay with the module's name */
} endings[] = {
    {".{weight,weight_v,scale,gamma}", WEIGHT, 0},
    {".bias", BIAS, 0},
    {".{diff_b,b_norm}", DIFF_BIAS, 0}, {".w_norm", NORM_DIFF, 0},
    {".alpha", ALPHA, 0}, {".{lora_B,lora_up}.bias", UP_BIAS, 0},
    {".lora_magnitude_vector{,.weight}", MAGNITUDE, 0}, {".dora_scale", DORA_SCALE, 0},
    {".{scalar,diff_m,hada_w2_a,hada_w2_b,hada_t2}", COMPANION, 0},
    {".{scale_weight,scale_input,input_scale,comfy_quant,qzeros}", COMPANION, 0},
    {".weight{_g,_shape,_scale_inv,.quant_map,.nested_absmax,.nested_quant_map}", COMPANION, 0},
    {".weight.quant_state.bitsandbytes__{nf4,fp4}", COMPANION, 0},
    {".{scales,weight_scale}", SCALES, 0},
    {".weight_scale_2", FP4_SCALE, 0},
    {".biases", BIASES, 0},
    {".weight.absmax", ABSMAX, 0},
    {".qweight", QWEIGHT, 0},
    {".weight_packed", PACKED_WEIGHT, 0},
    {".g_idx", GROUP_INDEX, 0},

    {".diff", DIFF, 0},
    {"{.lora_A,.lora_down,{.lora,_lora,.lora_linear_layer}.down}{,.weight}", DOWN, 0},
    {"{.lora_B,.lora_up,{.lora,_lora,.lora_linear_layer}.up}{,.weight}", UP, 0},
    {"_lora{1,2}.down.weight", DOWN, 6}, /* XLabs: the digit names the stream */
    {"_lora{1,2}.up.weight", UP, 6},
    {"{.weight.lora_a,.lora_a.weight}", DOWN, 0}, /* llama.cpp, torchtune */
    {"{.weight.lora_b,.lora_b.weight}", UP, 0},
    {".lora_a", DOWN_BY_COLUMN, 0}, /* MLX */
    {".lora_b", UP_BY_COLUMN, 0},
    {".lora_embedding_A", EMBEDDING_DOWN, 0},
    {".lora_embedding_B", EMBEDDING_UP, 0},
    {".hada_w1_a", HADA_A, 0}, {".hada_w1_b", HADA_B, 0},
    {".lokr_w1", KRON_1, 0}, {".lokr_w1_a", KRON_1A, 0}, {".lokr_w1_b", KRON_1B, 0},
    {".lokr_w2", KRON_2, 0}, {".lokr_w2_a", KRON_2A, 0}, {".lokr_w2_b", KRON_2B, 0},
    {".{hada_t1,lokr_t2}", CORE, 0}, {".lora_mid.weight", MID, 0}, /* these hold the kernel */
};

static const td_ending public_endings[PART_COUNT] = {
    [WEIGHT] = TD_ENDING_WEIGHT, [BIAS] = TD_ENDING_BIAS,
    [DOWN] = TD_ENDING_DOWN, [UP] = TD_ENDING_UP, [MID] = TD_ENDING_MID,
    [EMBEDDING_DOWN] = TD_ENDING_EMBEDDING_DOWN, [EMBEDDING_UP] = TD_ENDING_EMBEDDING_UP,
    [ALPHA] = TD_ENDING_ALPHA, [UP_BIAS] = TD_ENDING_UP_BIAS,
    [MAGNITUDE] = TD_ENDING_MAGNITUDE, [DORA_SCALE] = TD_ENDING_DORA_SCALE,
    [DIFF] = TD_ENDING_DIFF, [NORM_DIFF] = TD_ENDING_DIFF, [DIFF_BIAS] = TD_ENDING_DIFF_BIAS,
};

static const char wrappers[] =
    "{{model,diffusion_model,net,control_model,unet,transformer,dit,pipe,base_model,module,"
    "_orig_mod,state_dict,language_model,llm,thinker,gpt_neox,bert,roberta,distilbert,vit}.,"
    "{lora_{unet,unet_,transformer},lycoris,model,language_model}_}";
// clang-format on

static td_trie_node ending_nodes[1024], wrapper_nodes[256];
static pthread_once_t tries_filled = PTHREAD_ONCE_INIT;

static size_t reverse(char *text, size_t length)
{
    for (size_t i = 0; i < length / 2; i++) {
        char letter = text[i];
        text[i] = text[length - 1 - i];
        text[length - 1 - i] = letter;
    }
    return length;
}

static void mark(td_trie_node *node, size_t row)
{
    node->value = (uint16_t)(row + 1);
}

static void fill_tries(void)
{
    td_trie trie = {ending_nodes, TD_COUNT(ending_nodes), 0};
    for (size_t row = 0; row < TD_COUNT(endings); row++)
        td_trie_add(&trie, endings[row].pattern, reverse, mark, row);
    td_trie_add(&(td_trie){wrapper_nodes, TD_COUNT(wrapper_nodes), 0}, wrappers, NULL, mark, 0);
}

td_text td_strip_wrappers(td_text name)
{
    pthread_once(&tries_filled, fill_tries);
    for (;;) {
        size_t longest = 0, at = 0;
        for (size_t i = 0; i < name.length; i++) {
            at = td_trie_step(wrapper_nodes, at, name.data[i]);
            if (!at)
                break;
            if (wrapper_nodes[at].value)
                longest = i + 1;
        }
        if (!longest)
            return name;
        name = (td_text){name.data + longest, name.length - longest};
    }
}

/* A name with no ending that we know is a weight by itself. */
static part take_ending(td_text *name)
{
    part found = WEIGHT;
    for (size_t i = name->length, at = 0; i-- > 0;) {
        at = td_trie_step(ending_nodes, at, name->data[i]);
        if (!at)
            break;
        if (ending_nodes[at].value) {
            const struct ending *ending = &endings[ending_nodes[at].value - 1];
            found = ending->part;
            name->length = i + ending->kept;
        }
    }
    return found;
}

static part split_name(td_text *name, const td_tensor *tensor)
{
    *name = td_tensor_name(tensor);
    part found = take_ending(name);
    /* PEFT may put the adapter's name after the factor's: ".lora_A.default.weight". */
    const char *dot = found == WEIGHT ? memrchr(name->data, '.', name->length) : NULL;
    if (!dot || dot == name->data || (dot[-1] != 'A' && dot[-1] != 'B'))
        return found;
    td_text shorter = {name->data, (size_t)(dot - name->data)};
    found = take_ending(&shorter);
    if (found != WEIGHT)
        *name = shorter;
    return found;
}

td_ending td_ending_of(td_text *name, const td_tensor *tensor)
{
    pthread_once(&tries_filled, fill_tries);
    return public_endings[split_name(name, tensor)];
}

/* 0 is unknown, and so is what overflows. */
static uint64_t times(uint64_t a, uint64_t b)
{
    uint64_t product;
    return td_mul_size(&product, a, b) ? product : 0;
}

static uint64_t axes_from(const td_tensor *tensor, size_t first)
{
    uint64_t product = tensor && tensor->ndim >= 2;
    for (size_t axis = first; product && axis < tensor->ndim; axis++)
        product = times(product, tensor->shape[axis]);
    return product;
}

static uint64_t rows(const td_tensor *tensor)
{
    return tensor && tensor->ndim >= 2 ? tensor->shape[0] : 0;
}

static uint64_t columns(const td_tensor *tensor)
{
    return axes_from(tensor, 1);
}

static uint64_t vector_length(const td_tensor *tensor)
{
    return tensor && tensor->ndim == 1 && tensor->shape[0] > 1 ? tensor->shape[0] : 0;
}

static void set_delta(td_module *module, const char *form, uint64_t out, uint64_t in)
{
    module->form = form;
    module->out = out;
    module->in = in;
}

static void measure_kronecker(td_module *module, const td_tensor *const *p)
{
    uint64_t out = p[KRON_2] ? rows(p[KRON_2]) : p[CORE] ? columns(p[KRON_2A]) : rows(p[KRON_2A]);
    set_delta(
        module, "LoKr", times(out, rows(p[p[KRON_1] ? KRON_1 : KRON_1A])),
        times(columns(p[p[KRON_2] ? KRON_2 : KRON_2B]), columns(p[p[KRON_1] ? KRON_1 : KRON_1B])));
}

/* llama.cpp's token table has a [tokens, rank] and b [width, rank]. Its experts have one more axis
 * before the usual two. */
static void measure_lora(td_module *module, const td_tensor *down, const td_tensor *up)
{
    bool is_gguf = down && up && td_ends_with(down->name, ".weight.lora_a");
    if (is_gguf && td_text_is(module->name, "token_embd")) {
        set_delta(module, "LoRA", rows(down), rows(up));
    } else if (is_gguf && down->ndim == 3 && up->ndim == 3) {
        set_delta(module, "LoRA", rows(up), times(up->shape[1], down->shape[2]));
    } else {
        set_delta(module, "LoRA", rows(up), columns(down));
        module->rank = rows(down);
    }
}

static void measure_delta(td_module *module, const td_tensor *const *p)
{
    if (p[DOWN] || p[UP])
        measure_lora(module, p[DOWN], p[UP]);
    else if (p[DOWN_BY_COLUMN] || p[UP_BY_COLUMN])
        set_delta(module, "LoRA", columns(p[UP_BY_COLUMN]), rows(p[DOWN_BY_COLUMN]));
    else if (p[EMBEDDING_DOWN] || p[EMBEDDING_UP])
        set_delta(module, "LoRA", columns(p[EMBEDDING_DOWN]), rows(p[EMBEDDING_UP]));
    else if (p[HADA_A] || p[HADA_B])
        set_delta(module, "LoHa", p[CORE] ? columns(p[HADA_A]) : rows(p[HADA_A]),
                  columns(p[HADA_B]));
    else if (p[DIFF])
        set_delta(module, "diff", rows(p[DIFF]), columns(p[DIFF]));
    else if (p[KRON_1] || p[KRON_1A] || p[KRON_2] || p[KRON_2A])
        measure_kronecker(module, p);
    if (p[CORE] || p[MID])
        module->in = times(module->in, axes_from(p[p[CORE] ? CORE : MID], 2));
    module->length = vector_length(p[DIFF]);
}

static void measure_weight(td_module *module, const td_tensor *const *p)
{
    const td_tensor *weight = p[WEIGHT];
    if (p[QWEIGHT]) {
        /* GPTQ packs the inputs and AWQ the outputs; the scales of both are [groups, out]. */
        module->out = columns(p[SCALES]);
        bool outputs_packed = columns(p[QWEIGHT]) < module->out;
        module->in = outputs_packed ? rows(p[QWEIGHT]) : vector_length(p[GROUP_INDEX]);
    } else if (p[PACKED_WEIGHT]) {
        module->out = rows(p[PACKED_WEIGHT]);
    } else if (weight && p[ABSMAX]) {
        module->elements = weight->ndim >= 2 ? times(weight->bytes, 2) : 0;
    } else if (weight) {
        bool packed = p[SCALES] && (p[BIASES] || weight->dtype == TD_U8 || weight->dtype == TD_U32);
        module->out = rows(weight);
        module->in = times(columns(weight), p[FP4_SCALE] ? 2 : !packed);
        module->length = vector_length(weight);
        module->weight = weight;
    }
}

void td_module_read(td_module *module, const td_tensor *first, const td_tensor *end)
{
    pthread_once(&tries_filled, fill_tries);
    const td_tensor *parts[PART_COUNT] = {0}, *tensor = first;
    *module = (td_module){0};
    part found = split_name(&module->name, tensor);
    bool has_factors = false;
    for (td_text name = module->name;;) {
        parts[found] = tensor++;
        has_factors |= found >= DIFF;
        /* Most names of other modules are rejected without parsing their ending. */
        if (tensor == end || tensor->name_length <= name.length ||
            memcmp(tensor->name, name.data, name.length) != 0)
            break;
        found = split_name(&name, tensor);
        if (name.length != module->name.length)
            break;
    }
    module->tensors = (size_t)(tensor - first);
    /* Factors beside the matrix itself are part of a whole model, as in SVDQuant. */
    if (has_factors && !parts[QWEIGHT] && !rows(parts[WEIGHT]))
        measure_delta(module, parts);
    else
        measure_weight(module, parts);
    module->bias_length = vector_length(parts[parts[BIAS] ? BIAS : DIFF_BIAS]);
}

void td_append_matrix(td_buffer *text, uint64_t out, uint64_t in)
{
    if (out && in)
        td_buffer_printf(text, " [%" PRIu64 ",%" PRIu64 "]", out, in);
    else if (out || in)
        td_buffer_printf(text, out ? " [%" PRIu64 ",?]" : " [?,%" PRIu64 "]", out | in);
}
