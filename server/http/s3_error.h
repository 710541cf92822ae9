/* Telling S3's requests from others, and refusing them in S3's own terms. */
#pragma once

#include "server/http/request.h"

#define TD_S3_BUCKET "repos"
#define TD_XML_TYPE "application/xml"
#define TD_XML_DECLARATION "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n"

/* One for the bucket's path, or one that an S3 client has marked, whatever its path. That is how
 * ListBuckets differs from a request for the web page. */
bool td_is_s3_request(const td_request *request);

/* The errors for which no td_status is exact enough. */
typedef enum td_s3_error {
    TD_S3_BY_STATUS,
    TD_S3_ACCESS_DENIED,
    TD_S3_BAD_HEADER,
    TD_S3_BAD_QUERY,
    TD_S3_UNKNOWN_KEY,
    TD_S3_WRONG_SIGNATURE,
    TD_S3_SKEWED_CLOCK,
    TD_S3_NO_SUCH_BUCKET,
} td_s3_error;

TD_PRINTF(4, 5)
td_status td_s3_fail(td_request *request, td_error *err, td_s3_error which, const char *format,
                     ...);
/* Appends the XML, and returns the HTTP status. `status` is the one that other routes give. */
unsigned td_s3_describe_error(td_buffer *xml, const td_request *request, const td_error *error,
                              unsigned status);

bool td_xml_can_hold(const char *utf8);
/* Appends <name>text</name>. What XML cannot hold, even escaped, becomes U+FFFD. */
void td_xml_element(td_buffer *xml, const char *name, td_text text);
