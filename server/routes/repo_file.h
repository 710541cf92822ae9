/* Sending a repo's file, for the Hub and for S3. */
#pragma once

#include "core/hub/revision.h"
#include "server/http/request.h"

/* `tag` is for the ETag. */
td_status td_send_repo_file(td_request *request, const td_repo_entry *entry, const char *tag,
                            td_error *err);
