#include "core/arch/declared.h"

#include <ctype.h>

#include "core/base/util.h"
#include "core/formats/meta.h"

enum { LONGEST_VALUE = 120 };

/* Sought in the value's letters and digits, in lower case. The first that is found decides. */
// clang-format off
static const struct {
    const char *word, *family;
} declarations[] = {
    {"animatediff", NULL}, {"animagine", NULL}, {"flux3", NULL}, {"hunyuanvideo15", NULL},
    {"chroma", "chroma"}, {"flux2", "flux2"}, {"flux", "flux"}, {"qwen", "qwen-image"},
    {"wan", "wan"}, {"anima", "dit-adaln"}, {"cosmospredict2", "dit-adaln"},
    {"xlv1refiner", "sdxl-refiner"}, {"sdxlrefiner", "sdxl-refiner"},
    {"sdxl", "sdxl"}, {"stablediffusionxl", "sdxl"},
    {"stablediffusionv1", "sd1"}, {"stablediffusionv2", "sd2"},
    {"stablediffusionv3", "sd3"}, {"stablediffusion3", "sd3"},
    {"hunyuanvideo", "hunyuan-video"}, {"zimage", "z-image"}, {"ltx", "ltx"}, {"krea2", "krea2"},
    {"minimaxh3", "minimax-h3"}, {"ernieimage", "ernie-image"},
};
// clang-format on

static const char *family_named_by(const char *value)
{
    char letters[LONGEST_VALUE + 1];
    size_t length = 0;
    for (; *value && length < LONGEST_VALUE; value++)
        if (isalnum((unsigned char)*value))
            letters[length++] = (char)tolower((unsigned char)*value);
    letters[length] = '\0';
    for (size_t i = 0; i < TD_COUNT(declarations); i++)
        if (strstr(letters, declarations[i].word))
            return declarations[i].family;
    return NULL;
}

const char *td_declared_family(const td_table *table, td_buffer *why)
{
    static const char key[] = "modelspec.architecture";
    td_meta meta = {.only_key = td_text_of(key)};
    td_error err;
    td_status status = td_meta_read(&meta, table, &err);
    const char *value = status == TD_OK ? td_meta_find(&meta, key) : NULL;
    const char *family = value ? family_named_by(value) : NULL;
    if (family)
        td_buffer_printf(why, "; going by the metadata, whose %s is %.*s", key, LONGEST_VALUE,
                         value);
    else if (value)
        td_buffer_printf(why, "; nor does its %s, %.*s", key, LONGEST_VALUE, value);
    else if (status != TD_OK)
        td_buffer_puts(why, "; its metadata could not be read");
    why->failed |= status == TD_NO_MEMORY;
    td_meta_free(&meta);
    return family;
}
