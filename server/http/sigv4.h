/* Checks AWS Signature Version 4, in the Authorization header or in a presigned URL. The access key
 * is a token's name, and the secret key is the token. */
#pragma once

#include <time.h>

#include "server/http/request.h"

/* Sets request->token, or fails with one of S3's errors. */
td_status td_sigv4_check(td_request *request, time_t now, td_error *err);
