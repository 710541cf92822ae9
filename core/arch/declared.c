#include "core/arch/declared.h"

#include <ctype.h>

#include "core/base/util.h"

enum { MAX_VALUE_BYTES = 120 };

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
    char letters[MAX_VALUE_BYTES + 1];
    size_t length = 0;
    for (; *value && length < MAX_VALUE_BYTES; value++)
        if (isalnum((unsigned char)*value))
            letters[length++] = (char)tolower((unsigned char)*value);
    letters[length] = '\0';
    for (size_t i = 0; i < TD_COUNT(declarations); i++)
        if (strstr(letters, declarations[i].word))
            return declarations[i].family;
    return NULL;
}

const char *td_declared_family(const char *declared, td_buffer *why)
{
    const char *family = family_named_by(declared);
    td_buffer_printf(why, "; %s modelspec.architecture%s \"%.*s\"",
                     family ? "going by the metadata, whose" : "nor does its", family ? " is" : ",",
                     MAX_VALUE_BYTES, declared);
    return family;
}
