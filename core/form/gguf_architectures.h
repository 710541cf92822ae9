/* The architectures that can be translated from GGUF, and the tensors that each has. */
#pragma once

#include "core/form/gguf.h"

/* What the length of an axis must be. */
typedef enum td_gguf_size {
    TD_SIZE_NONE, /* a vector has no second axis */
    TD_SIZE_WIDTH,
    TD_SIZE_VOCABULARY,
    TD_SIZE_CONTEXT,
    TD_SIZE_HEAD,
    TD_SIZE_Q,   /* all query heads */
    TD_SIZE_KV,  /* all key heads, or all value heads */
    TD_SIZE_QKV, /* the three together */
    TD_SIZE_MLP,
    TD_SIZE_GATE_UP, /* twice that */
    TD_SIZE_EXPERTS,
    TD_SIZE_EXPERT_MLP,
    TD_SIZE_COUNT
} td_gguf_size;

/* The groups of modules that have biases together. */
enum { TD_BIAS_QKV = 1, TD_BIAS_O = 2, TD_BIAS_MLP = 4, TD_BIAS_NORM = 8 };
enum { TD_BIAS_ATTENTION = TD_BIAS_QKV | TD_BIAS_O };

/* A weight, and perhaps a bias. Lists of these end with a zeroed one. */
typedef struct td_gguf_module {
    const char *stored, *name; /* a '#' in the name marks a stack of experts */
    td_gguf_size rows, columns;
    unsigned bias;
} td_gguf_module;

enum {
    TD_GGUF_PERMUTED = 1 << 0,   /* the rows of q and k */
    TD_GGUF_GEMMA = 1 << 1,      /* norms are stored plus one; windows and soft caps */
    TD_GGUF_GPT2 = 1 << 2,       /* matrices are transposed, and the config has its own keys */
    TD_GGUF_LONG_ROPE = 1 << 3,  /* phi3's two lists of factors, and partial rotation */
    TD_GGUF_EXPERT_MLP = 1 << 4, /* the experts have a size of their own */
    TD_GGUF_LOCAL_ROPE = 1 << 5, /* layers with a window have a theta of their own */
};

enum { TD_GGUF_MAX_GROUPS = 4 };

typedef struct td_gguf_architecture {
    const char *name, *model_type, *class_name;
    const char *block_prefix;
    const td_gguf_module *outer, *block[TD_GGUF_MAX_GROUPS];
    unsigned traits;
    unsigned biases, optional_biases;
    const char *left_out;    /* globs of the tensors that are not weights of the language model */
    const char *experts_key; /* in config.json; NULL for a dense model */
    double theta;            /* if none is stored; 0 means 10,000 */
    unsigned window;         /* if none is stored */
    unsigned full_every;     /* each such layer attends to everything, and the rest to a window */
    unsigned blocks_of_27b;  /* Gemma's one size that scales queries by width / heads */
} td_gguf_architecture;

/* Prefers the row that has experts, or that has none, as asked. */
td_status td_gguf_find_architecture(const td_gguf_architecture **architecture, const char *name,
                                    bool has_experts, td_error *err);

/* A stored name, taken apart. */
typedef struct td_gguf_place {
    const td_gguf_module *module;
    bool is_in_block, is_bias;
    uint64_t block;
} td_gguf_place;

/* False if the architecture has no such tensor. */
bool td_gguf_locate(td_gguf_place *place, const td_gguf_architecture *architecture, td_text stored);
td_gguf_name td_gguf_name_at(const td_gguf_place *place, const td_gguf_architecture *architecture);
