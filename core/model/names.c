#include "core/model/names.h"

#include <ctype.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <strings.h>

#include "core/base/file.h"
#include "core/base/util.h"
#include "core/formats/limits.h"

static const char *const sharded_extensions[] = {".safetensors", ".gguf", ".bin"};

static const char *const main_stems[] = {"model", "diffusion_pytorch_model", "adapter_model",
                                         "pytorch_model"};

/* Only these are served. Any other file beside a model stays private. */
// clang-format off
static const char side_files[] =
    "config.json config.yaml generation_config.json adapter_config.json params.json "
    "model_index.json scheduler_config.json open_clip_config.json genai_config.json "
    "*quant*_config.json *processor_config.json feature_extractor_config.json modules.json "
    "sentence_*_config.json config_sentence_transformers.json router_config.json "
    "audio_tokenizer_config.json "
    /* What transformers imports with trust_remote_code. */
    "modeling_*.py configuration_*.py tokenization_*.py processing_*.py image_processing_*.py "
    "video_processing_*.py feature_extraction_*.py README README.md LICENSE LICENSE.md "
    "LICENSE.txt";

static const char tokenizer_files[] =
    "entity_vocab.json bpe.codes tokenizer*.json tokenizer.model* vocab*.json vocab*.txt "
    "target_vocab.json merges.txt *.tiktoken *.spm sp*.model sentencepiece*.model tekken.json "
    "added_tokens.json special_tokens_map.json chat_template* normalizer.json tiktoken.model "
    "dict.txt";

/* What the Trainer of transformers, and accelerate, save beside the weights in order to resume. */
static const char training_files[] =
    "trainer_state.json training_args.bin optimizer.pt optimizer.bin scheduler.pt scheduler.bin "
    "scaler.pt rng_state.pth rng_state_[0-9]*.pth random_states_[0-9]*.pkl sampler.bin "
    "optimizer_[0-9]*.bin scheduler_[0-9]*.bin sampler_[0-9]*.bin";

/* In lower case. */
static const char variant_folders[] =
    "onnx gguf openvino coreml original cpu_and_mobile cuda directml f16 f32 bf16 fp8 fp16 fp32 "
    "int4 int8 cpu-int4* cpu-fp32 cuda-int4* cuda-fp16 directml-int4* mxfp4 mxfp4_moe nvfp4 "
    "q[1-8] q[1-8]_* iq[1-4]_* tq[12]_0 ud-q[1-8]_* ud-iq[1-4]_* ud-tq[12]_0";

/* Where experiment trackers keep a run's settings, logs and environment. */
static const char run_folders[] =
    "wandb mlruns mlartifacts lightning_logs tensorboard tb_logs runs logs outputs multirun "
    "ray_results sacred swanlog dvclive neptune comet clearml aim";

static const char wandb_runs[] =
    "run-* offline-run-* dryrun-* latest-run sweep-* latest-run/*";

/* Where version control keeps the content that a work tree's links lead to. */
static const char *const content_stores[] = {".git/annex/objects/", ".git/lfs/objects/", ".dvc/cache/"};

static const char *const never_models[] = {
    ".png", ".jpg", ".jpeg", ".webp", ".gif", ".mp4", ".wav", ".flac", ".mp3", ".py", ".pyc", ".log",
};

/* What downloaders call a file until it is whole. */
static const char *const unfinished[] = {
    ".part", ".partial", ".incomplete", ".crdownload", ".download", ".tmp", ".!qB", ".filepart",
    ".gstmp", ".downloadInProgress", TD_ARIA2_EXTENSION,
};
// clang-format on

static bool is_digit(char c)
{
    return c >= '0' && c <= '9';
}

bool td_parse_shard_name(td_shard_name *shard, const char *name)
{
    const char *of = NULL;
    for (const char *found = name; (found = strstr(found, "-of-")); found++)
        of = found;
    if (!of)
        return false;
    const char *number = of, *count = of + strlen("-of-"), *suffix = count;
    while (number > name && is_digit(number[-1]))
        number--;
    while (is_digit(*suffix))
        suffix++;
    if (number == name || number[-1] != '-' || *suffix != '.')
        return false;

    *shard =
        (td_shard_name){{name, (size_t)(number - 1 - name)}, of, suffix, (int)(of - number), 0, 0};
    bool shardable = false;
    for (size_t i = 0; i < TD_COUNT(sharded_extensions); i++)
        shardable |= td_ends_with(suffix, sharded_extensions[i]);
    return shardable && td_parse_u64(&shard->number, (td_text){number, (size_t)(of - number)}) &&
           td_parse_u64(&shard->count, (td_text){count, (size_t)(suffix - count)}) &&
           shard->count > 0 && shard->number <= shard->count && shard->count <= TD_MAX_FILES;
}

bool td_same_shard_set(const td_shard_name *a, const td_shard_name *b)
{
    return td_text_compare(a->stem, b->stem) == 0 && strcmp(a->rest, b->rest) == 0;
}

char *td_shard_sibling(td_arena *arena, const td_shard_name *shard, uint64_t number)
{
    return td_arena_printf(arena, "%.*s-%0*" PRIu64 "%s", (int)shard->stem.length, shard->stem.data,
                           shard->digits, number, shard->rest);
}

/* Where ".safetensors" starts in "model.safetensors.index.json", or NULL. */
static const char *find_extension(const char *name, const char *extension)
{
    for (const char *at = name; (at = strstr(at, extension)); at++)
        if (at[strlen(extension)] == '.' && strstr(at, ".index."))
            return at;
    return NULL;
}

const char *td_index_extension(const char *name)
{
    for (size_t i = 0; td_ends_with(name, ".json") && i < TD_COUNT(sharded_extensions); i++)
        if (find_extension(name, sharded_extensions[i]))
            return sharded_extensions[i];
    return NULL;
}

static int length_before_extension(const char *name)
{
    const char *dot = strrchr(name, '.');
    return (int)(dot ? (size_t)(dot - name) : strlen(name));
}

char *td_model_stem(td_arena *arena, const char *name)
{
    const char *extension = td_index_extension(name);
    td_shard_name shard;
    if (extension) { /* diffusers has put a variant both before ".index" and after it */
        const char *at = find_extension(name, extension), *index = strstr(at, ".index.");
        const char *before = at + strlen(extension), *after = index + strlen(".index");
        return td_arena_printf(arena, "%.*s%.*s%.*s", (int)(at - name), name, (int)(index - before),
                               before, length_before_extension(after), after);
    }
    if (td_parse_shard_name(&shard, name)) {
        /* Some writers repeat the extension: model.safetensors-00001-of-00002.safetensors. */
        size_t length = shard.stem.length, repeated = strlen(shard.suffix);
        if (length > repeated && memcmp(name + length - repeated, shard.suffix, repeated) == 0)
            length -= repeated;
        return td_arena_printf(arena, "%.*s%.*s", (int)length, name,
                               length_before_extension(shard.suffix), shard.suffix);
    }
    return td_arena_printf(arena, "%.*s", length_before_extension(name), name);
}

static unsigned find_main_stem(td_text word)
{
    unsigned which = 0;
    while (which < TD_COUNT(main_stems) && !td_text_is(word, main_stems[which]))
        which++;
    return which;
}

bool td_is_main_weights_name(const char *name)
{
    td_shard_name shard;
    size_t length = strcspn(name, ".");
    if (td_parse_shard_name(&shard, name))
        length = td_min(length, shard.stem.length);
    return find_main_stem((td_text){name, length}) < TD_COUNT(main_stems);
}

unsigned td_main_weights_preference(const char *name, const char *stem, const char *format)
{
    size_t length = strcspn(stem, ".");
    unsigned which = find_main_stem((td_text){stem, length});
    if (which == TD_COUNT(main_stems))
        return TD_NOT_MAIN;

    td_shard_name shard;
    unsigned variant = stem[length] != '\0';
    unsigned other_format = !format || strcmp(format, "safetensors") != 0;
    unsigned form = td_index_extension(name) ? 1 : td_parse_shard_name(&shard, name) ? 2 : 0;
    return variant << 12 | other_format << 8 | which << 4 | form;
}

static bool is_digest(const char *name, size_t digits)
{
    return strlen(name) == digits && strspn(name, "0123456789abcdef") == digits;
}

const char *td_snapshot_commit(const char *path)
{
    const char *name = td_base_name(path);
    return is_digest(name, TD_COMMIT_DIGITS) && fnmatch("*/models--*/snapshots/*", path, 0) == 0
               ? name
               : NULL;
}

bool td_is_own_commit(const char *commit)
{
    return td_starts_with(commit + TD_COMMIT_DIGITS - 8, "0000000");
}

const char *td_blob_name(const char *path)
{
    const char *name = td_base_name(path);
    bool is_digest_name = is_digest(name, TD_COMMIT_DIGITS) || is_digest(name, TD_BLOB_DIGITS);
    return is_digest_name && strstr(path, "blobs/") ? name : NULL;
}

/* ---- The names of repos ---- */

enum { MAX_ID_PART = 96, MAX_MADE_PART = 80 };

static bool is_word_character(char c)
{
    return is_digit(c) || c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

static bool is_id_part(td_text part)
{
    for (size_t i = 0; i < part.length; i++) {
        char c = part.data[i];
        bool is_inside = i && i + 1 < part.length;
        if (!is_word_character(c) &&
            !(is_inside && (c == '-' || c == '.') && c != part.data[i - 1]))
            return false;
    }
    return part.length && part.length <= MAX_ID_PART;
}

static bool ends_in_git(td_text name)
{
    return name.length >= 4 && memcmp(name.data + name.length - 4, ".git", 4) == 0;
}

bool td_is_repo_id(td_text name)
{
    td_text first, rest = name;
    return td_text_next(&first, &rest, '/') && is_id_part(first) &&
           (!rest.data || is_id_part(rest)) && !ends_in_git(name);
}

/* Each run of other characters becomes a dash, but a lone dot stays. Of a long name the end is
 * kept, where the folders of one run differ. */
static const char *make_id_part(char part[MAX_MADE_PART + 1], td_text text)
{
    char *end = part + MAX_MADE_PART, *start = end, gap = '\0';
    *end = '\0';
    for (size_t i = text.length; i-- > 0 && start - part >= 2;) {
        if (!is_word_character(text.data[i])) {
            gap = !gap && text.data[i] == '.' && strcmp(start, "git") != 0 ? '.' : '-';
            continue;
        }
        if (gap && start < end)
            *--start = gap;
        *--start = text.data[i];
        gap = '\0';
    }
    return start < end ? start : "model";
}

char *td_make_repo_id(td_arena *arena, td_text path)
{
    char org[MAX_MADE_PART + 1], name[MAX_MADE_PART + 1];
    td_text first;
    td_text_next(&first, &path, '/');
    return td_arena_printf(arena, "%s%s%s", make_id_part(org, first), path.data ? "/" : "",
                           path.data ? make_id_part(name, path) : "");
}

/* ---- Kinds of file and folder ---- */

bool td_is_variant_folder(const char *name)
{
    char lower[NAME_MAX + 1];
    snprintf(lower, sizeof lower, "%s", name);
    for (char *c = lower; *c; c++)
        *c = (char)tolower((unsigned char)*c);
    return td_matches_any(lower, variant_folders);
}

bool td_is_tokenizer_file(const char *name)
{
    return td_matches_any(name, tokenizer_files);
}

bool td_is_side_file(const char *name)
{
    return td_matches_any(name, side_files) || td_is_tokenizer_file(name);
}

bool td_is_training_file(const char *name)
{
    return td_matches_any(name, training_files);
}

bool td_is_run_folder(const char *name)
{
    return td_matches_any(name, run_folders);
}

bool td_is_wandb_run(const char *parent, const char *name)
{
    return (strcmp(parent, "wandb") == 0 || td_starts_with(parent, "wandb/")) &&
           td_matches_any(name, wandb_runs);
}

bool td_is_private_path(const char *path)
{
    for (const char *part = path, *parent = ""; *part; part += strspn(part, "/")) {
        size_t length = strcspn(part, "/");
        for (size_t i = 0; i < TD_COUNT(content_stores); i++)
            if (td_starts_with(part, content_stores[i]))
                length = strlen(content_stores[i]);
        if ((*part == '.' && !memchr(part, '/', length)) || td_is_wandb_run(parent, part))
            return true;
        parent = part;
        part += length;
    }
    return false;
}

static bool has_extension(const char *name, const char *const *extensions, size_t count)
{
    const char *extension = strrchr(name, '.');
    for (size_t i = 0; extension && i < count; i++)
        if (strcasecmp(extension, extensions[i]) == 0)
            return true;
    return false;
}

/* The AWS command line and rclone add eight hexadecimal digits. */
static bool ends_in_random_digits(td_text name)
{
    enum { DIGITS = 8 };
    if (name.length <= DIGITS + 1)
        return false;
    const char *dot = name.data + name.length - DIGITS - 1;
    return *dot == '.' && memchr(name.data, '.', (size_t)(dot - name.data)) &&
           strspn(dot + 1, "0123456789abcdefABCDEF") == DIGITS;
}

bool td_is_never_a_model(const char *name)
{
    /* Eight decimal digits are more likely a date. */
    return has_extension(name, never_models, TD_COUNT(never_models)) ||
           has_extension(name, unfinished, TD_COUNT(unfinished)) ||
           (ends_in_random_digits(td_text_of(name)) && strpbrk(strrchr(name, '.'), "abcdefABCDEF"));
}

td_text td_temporary_file_target(const char *name)
{
    /* rsync --delay-updates, and the safetensors library */
    if (strcmp(name, ".~tmp~") == 0 || fnmatch(".tmp??????", name, 0) == 0)
        return td_text_of("");
    bool is_hidden = name[0] == '.';
    td_text target = {name + is_hidden, (size_t)length_before_extension(name + is_hidden)};
    if (has_extension(name, unfinished, TD_COUNT(unfinished))) {
        if (ends_in_random_digits(target))
            target.length -= strlen(".01234567");
        return target;
    }
    bool is_rsyncs = fnmatch(".*.??????", name, 0) == 0 && fnmatch("*.sha[0-9][0-9][0-9]", name, 0);
    bool is_awss = ends_in_random_digits(td_text_of(name)) && td_is_never_a_model(name);
    return is_rsyncs || is_awss ? target : (td_text){0};
}

td_text td_scale_file_owner(const char *name)
{
    static const char of_scales[] = "map scale scales scaling amax";
    static const char fillers[] =
        "fp8 int8 e4m3* e5m2 weight weights factors inv quant dequant dict table";
    if (!strcasestr(name, "map") && !strcasestr(name, "scal") && !strcasestr(name, "amax"))
        return (td_text){0};
    char stem[NAME_MAX + 1];
    snprintf(stem, sizeof stem, "%.*s", length_before_extension(name), name);
    for (char *c = stem; *c; c++)
        *c = (char)tolower((unsigned char)*c);
    bool names_scales = false;
    for (char *word = stem + strlen(stem); word > stem;) {
        while (word > stem && !strchr("._-", word[-1]))
            word--;
        if (!td_matches_any(word, of_scales) && !td_matches_any(word, fillers))
            break;
        names_scales |= td_matches_any(word, of_scales);
        word -= word > stem;
        *word = '\0';
    }
    return names_scales && !td_is_never_a_model(name) ? (td_text){name, strlen(stem)}
                                                      : (td_text){0};
}
