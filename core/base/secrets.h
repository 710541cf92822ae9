/* Telling passwords, keys and access tokens from other settings. Trainers save their whole
 * configuration with a checkpoint, and clients put keys in URLs. */
#pragma once

#include "core/base/text.h"

#define TD_REDACTED "[redacted]"

/* What a setting's name says of its value. Each level hides more than the one before. */
typedef enum td_secrecy {
    TD_NOT_SECRET,
    TD_SECRET_IF_RANDOM,   /* "service_key", but also "image_key" */
    TD_SECRET_UNLESS_WORD, /* "slack_token", but also "fill_token" */
    TD_SECRET,             /* "db.password", "apiKey" */
} td_secrecy;

td_secrecy td_secrecy_of(td_text name);
bool td_is_secret(td_secrecy secrecy, td_text value);

/* Appends text that may itself hold settings, as JSON, YAML, a command line or a URL, with
 * TD_REDACTED in place of each secret. */
void td_append_redacted(td_buffer *out, td_text text);
