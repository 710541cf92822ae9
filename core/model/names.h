/* What the ecosystem's file names mean. */
#pragma once

#include "core/base/arena.h"
#include "core/base/text.h"

#define TD_ARIA2_EXTENSION ".aria2"
#define TD_DCP_METADATA ".metadata" /* the one hidden file that can be part of a model */

/* "<stem>-00002-of-00005<suffix>" */
typedef struct td_shard_name {
    td_text stem;
    const char *rest;   /* from "-of-" on */
    const char *suffix; /* ".safetensors", ".fp16.bin" */
    int digits;
    uint64_t number, count;
} td_shard_name;

bool td_parse_shard_name(td_shard_name *shard, const char *name);
bool td_same_shard_set(const td_shard_name *a, const td_shard_name *b);
char *td_shard_sibling(td_arena *arena, const td_shard_name *shard, uint64_t number);

/* ".safetensors" for "model.safetensors.index.json"; NULL if it does not name a shard index. */
const char *td_index_extension(const char *name);

/* The name without its extension, shard numbers or ".index.json": "model", "model.fp16". */
char *td_model_stem(td_arena *arena, const char *name);

/* Orders the candidates for a directory's main weights, lowest first; TD_NOT_MAIN for others. */
enum { TD_NOT_MAIN = 1 << 20 };
unsigned td_main_weights_preference(const char *name, const char *stem, const char *format);
bool td_is_main_weights_name(const char *name);

enum { TD_COMMIT_DIGITS = 40, TD_BLOB_DIGITS = 64 /* of a large file; a small one's has 40 */ };

enum { TD_MAX_REF_PARTS = 8 }; /* in a name such as refs/pr/1 */

/* These return the last part of a path in a Hugging Face cache, or NULL if the path is not that of
 * a snapshot, or of a blob. */
const char *td_snapshot_commit(const char *path);
const char *td_blob_name(const char *path);

/* Whether tensord made up this commit of a repo: those end in a small number, of 8 digits. */
bool td_is_own_commit(const char *commit);

/* Whether huggingface_hub takes this as a repo's name. */
bool td_is_repo_id(td_text name);
/* One that it takes, with room for a short suffix: "a/b-c" for "a/b/c", and "my-m" for "my m". */
char *td_make_repo_id(td_arena *arena, td_text path);

/* Whether a folder is named for one format or precision of its parent's model: onnx, Q4_K_M. */
bool td_is_variant_folder(const char *name);

bool td_is_tokenizer_file(const char *name);
/* Configs, tokenizers and model cards, which belong to every model in their directory. */
bool td_is_side_file(const char *name);
/* The state of a training run, which a repo offers but which is part of no model. */
bool td_is_training_file(const char *name);
/* A folder such as runs/, which is no part of the repo that it lies in. */
bool td_is_run_folder(const char *name);
/* A folder into which wandb copies a run's settings and environment. It is treated as hidden. */
bool td_is_wandb_run(const char *parent, const char *name);
/* Whether a path, relative to a served directory, goes through something hidden. */
bool td_is_private_path(const char *path);
/* Pictures, source code, unfinished downloads: not worth opening to see whether it is a model. */
bool td_is_never_a_model(const char *name);
/* The final name of a copier's temporary file. It is empty if the temporary name does not show it,
 * and `data` is NULL if the file is not temporary. */
td_text td_temporary_file_target(const char *name);
/* If the name suggests a file of scales, the prefix of the models that it may belong to: "dit" for
 * "dit_fp8_map.pt", or "" for all models. Otherwise `data` is NULL. */
td_text td_scale_file_owner(const char *name);
