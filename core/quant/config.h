/* What a model's side files and metadata say about its quantization. */
#pragma once

#include <jansson.h>

#include "core/model/model.h"

/* Zeroed means that there are no settings. */
typedef struct td_quant_config {
    const char *method;      /* quant_method, or what stands for it; NULL without settings */
    json_t *settings;        /* from config.json, completed by the quantizer's own file */
    json_t *comfy;           /* ComfyUI's settings by layer, from the metadata */
    bool has_fp4_experts;    /* expert_dtype says so, in the settings or beside them */
    td_error unreadable;     /* TD_NEEDS_SCALES if the settings are malformed or contradictory */
    td_error not_understood; /* the result of td_check_settings */
} td_quant_config;

/* Fails only with errors that a retry may cure. Bad settings are noted in config->unreadable. */
td_status td_quant_config_read(td_quant_config *config, const td_model *model, td_error *err);
void td_quant_config_free(td_quant_config *config);
bool td_is_quant_config_file(const char *name);
/* Removes quantization settings from a parsed config.json and its nested configs. If are_applied,
 * all of them go. Otherwise only those go that name no method, since no loader can read them. */
void td_quant_config_remove(json_t *root, bool are_applied);

/* A missing key, like one of another type, gives `otherwise`, or 0 for a number. */
const char *td_quant_text(const json_t *object, const char *key, const char *otherwise);
int64_t td_quant_number(const json_t *object, const char *key);
/* The model_type of a config.json, or diffusers' _class_name; or NULL. */
const char *td_config_type(const json_t *config);
/* Whether the model or any of its parts, such as text_config, is of one of these types. */
bool td_config_has_type(const json_t *config, const char *types);
/* Whether the value is there and is not null, false, zero or empty. */
bool td_quant_is_set(const json_t *value);
