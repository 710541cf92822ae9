/* The part of S3 that reads: one bucket, whose keys are the files of the repos. */
#include <time.h>

#include "core/base/util.h"
#include "core/hub/bucket.h"
#include "server/http/response.h"
#include "server/http/s3_error.h"
#include "server/routes/listing.h"
#include "server/routes/repo_file.h"
#include "server/routes/routes.h"

#define NAMESPACE " xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\""
#define HTTP_DATE "%a, %d %b %Y %H:%M:%S GMT"

enum { MAX_KEYS = 1000, MAX_KEY_BYTES = 4096, DATE_BYTES = 32 };

static td_repo_query source_of(const td_request *request)
{
    return (td_repo_query){&request->context, request->snapshot, .thorough = !request->rescanned};
}

static time_t modified(td_object object)
{
    const time_t end_of_9999 = 253402300799;
    const td_file *file = object.entry->file;
    time_t when = file ? file->stamp.mtime.tv_sec : object.revision->modified;
    return when < 0 ? 0 : when < end_of_9999 ? when : end_of_9999;
}

static const char *format_date(char text[DATE_BYTES], td_object object, bool is_for_header)
{
    struct tm parts;
    gmtime_r(&(time_t){modified(object)}, &parts);
    strftime(text, DATE_BYTES, is_for_header ? HTTP_DATE : "%Y-%m-%dT%H:%M:%S.000Z", &parts);
    return text;
}

/* Without "-1", which marks an upload in parts, clients would take it for an MD5 and check it. */
#define ETAG "%.32s-1"

/* ---- Objects ---- */

static td_status check_unmodified(const td_request *request, td_object object, td_error *err)
{
    const char *since = td_request_header(request, MHD_HTTP_HEADER_IF_UNMODIFIED_SINCE);
    struct tm parts = {0};
    if (!since || td_request_header(request, MHD_HTTP_HEADER_IF_MATCH) ||
        !strptime(since, HTTP_DATE, &parts) || modified(object) <= timegm(&parts))
        return TD_OK;
    return td_fail(err, TD_PRECONDITION_FAILED,
                   "it has changed since If-Unmodified-Since; fetch the new content");
}

td_status td_route_s3_object(td_request *request, td_error *err)
{
    td_object object;
    td_repo_query source = source_of(request);
    TD_TRY(td_bucket_find(&object, &source, request->name, err));
    TD_TRY(check_unmodified(request, object, err));
    char date[DATE_BYTES];
    td_set_header(request, MHD_HTTP_HEADER_LAST_MODIFIED, format_date(date, object, true));
    const char *tag = td_arena_printf(&request->arena, ETAG, object.entry->tag);
    return tag ? td_send_repo_file(request, object.entry, tag, err) : td_fail_memory(err);
}

/* ---- Listing keys ---- */

typedef struct page {
    td_request *request;
    td_bucket_query query; /* for one more than is shown, to learn whether there are more */
    bool is_version_2, encodes_names;
    td_buffer items, xml;
} page;

static td_status read_name(td_text *name, const td_request *request, const char *key, td_error *err)
{
    *name = td_request_param(request, key);
    if (!name->data)
        *name = td_text_of("");
    if (name->length <= MAX_KEY_BYTES && td_is_utf8(*name))
        return TD_OK;
    return td_fail(err, TD_INVALID_PARAMETER, "%s must be UTF-8 of at most %d bytes", key,
                   MAX_KEY_BYTES);
}

static td_status read_choice(bool *is_given, const td_request *request, const char *key,
                             const char *only, td_error *err)
{
    td_text value = td_request_param(request, key);
    *is_given = value.length;
    if (!*is_given || td_text_is(value, only))
        return TD_OK;
    return td_fail(err, TD_INVALID_PARAMETER, "%s must be %s, or absent", key, only);
}

static td_status read_page(page *p, td_error *err)
{
    td_request *request = p->request;
    TD_TRY(read_choice(&p->is_version_2, request, "list-type", "2", err));
    TD_TRY(read_choice(&p->encodes_names, request, "encoding-type", "url", err));
    TD_TRY(read_name(&p->query.prefix, request, "prefix", err));
    TD_TRY(read_name(&p->query.delimiter, request, "delimiter", err));
    TD_TRY(read_name(&p->query.after, request, p->is_version_2 ? "start-after" : "marker", err));

    td_text given = td_request_param(request, "max-keys");
    uint64_t max_keys = MAX_KEYS;
    if (given.data && !td_parse_u64(&max_keys, given))
        return td_fail(err, TD_INVALID_PARAMETER, "max-keys: '%.*s' is not a whole number",
                       TD_SHOW(given));
    p->query.limit = td_min(max_keys, MAX_KEYS) + 1;
    td_text cursor = td_request_param(request, "continuation-token");
    if (p->is_version_2 && cursor.length &&
        td_cursor_parse(&p->query.after, &request->arena, cursor, err) != TD_OK)
        return td_error_context(err, "continuation-token");
    return TD_OK;
}

static void write_name(page *p, const char *element, td_text name)
{
    if (!p->encodes_names) {
        td_xml_element(&p->xml, element, name);
        return;
    }
    td_buffer_printf(&p->xml, "<%s>", element);
    td_append_percent_encoded(&p->xml, name, true);
    td_buffer_printf(&p->xml, "</%s>", element);
}

static void write_item(page *p, const td_bucket_item *item)
{
    const td_repo_entry *entry = item->object.entry;
    td_buffer_puts(&p->xml, entry ? "<Contents>" : "<CommonPrefixes>");
    write_name(p, entry ? "Key" : "Prefix", item->key);
    char date[DATE_BYTES];
    if (entry)
        td_buffer_printf(&p->xml,
                         "<LastModified>%s</LastModified><ETag>&quot;" ETAG "&quot;</ETag>"
                         "<Size>%ju</Size><StorageClass>STANDARD</StorageClass>",
                         format_date(date, item->object, false), entry->tag,
                         (uintmax_t)entry->bytes);
    td_buffer_puts(&p->xml, entry ? "</Contents>" : "</CommonPrefixes>");
}

/* Where this page began, and where the next begins if `last` is not NULL. */
static void write_position(page *p, const td_bucket_item *last)
{
    if (!p->is_version_2) {
        write_name(p, "Marker", p->query.after);
        if (last)
            write_name(p, "NextMarker", last->key);
        return;
    }
    td_text start = td_request_param(p->request, "start-after");
    td_text cursor = td_request_param(p->request, "continuation-token");
    if (start.length)
        write_name(p, "StartAfter", start);
    if (cursor.data)
        td_xml_element(&p->xml, "ContinuationToken", cursor);
    if (!last)
        return;
    td_buffer_puts(&p->xml, "<NextContinuationToken>");
    td_cursor_append(&p->xml, last->key);
    td_buffer_puts(&p->xml, "</NextContinuationToken>");
}

static td_status write_page(page *p, td_error *err)
{
    TD_TRY(read_page(p, err));
    td_repo_query source = source_of(p->request);
    TD_TRY(td_bucket_list(&p->items, &source, &p->query, err));
    const td_bucket_item *items = TD_ITEMS(&p->items, td_bucket_item);
    size_t found = TD_ITEM_COUNT(&p->items, td_bucket_item), max_keys = p->query.limit - 1;
    size_t count = td_min(found, max_keys);
    bool has_more = count && found > count;
    /* An altered marker would make the next page skip keys, or repeat them for ever. */
    if (has_more && !p->is_version_2 && !p->encodes_names &&
        !td_xml_can_hold(items[count - 1].key.data))
        return td_fail(err, TD_INVALID_PARAMETER,
                       "this page ends at '%.*s', which XML cannot hold; ask for encoding-type=url",
                       TD_SHOW(items[count - 1].key));

    td_buffer_puts(&p->xml, TD_XML_DECLARATION "<ListBucketResult" NAMESPACE "><Name>" TD_S3_BUCKET
                                               "</Name>");
    write_name(p, "Prefix", p->query.prefix);
    if (p->query.delimiter.length)
        write_name(p, "Delimiter", p->query.delimiter);
    write_position(p, has_more ? &items[count - 1] : NULL);
    if (p->is_version_2)
        td_buffer_printf(&p->xml, "<KeyCount>%zu</KeyCount>", count);
    td_buffer_printf(&p->xml, "<MaxKeys>%zu</MaxKeys>%s<IsTruncated>%s</IsTruncated>", max_keys,
                     p->encodes_names ? "<EncodingType>url</EncodingType>" : "",
                     has_more ? "true" : "false");
    /* Some clients keep only the first run of each kind of element. */
    for (int wants_prefixes = 0; wants_prefixes < 2; wants_prefixes++)
        for (size_t i = 0; i < count; i++) {
            if ((items[i].object.entry == NULL) == wants_prefixes)
                write_item(p, &items[i]);
            TD_TRY(td_request_admit_text(p->request, &p->xml, err));
        }
    td_buffer_puts(&p->xml, "</ListBucketResult>\n");
    return TD_OK;
}

/* ---- The bucket ---- */

td_status td_route_s3_bucket(td_request *request, td_error *err)
{
    bool lists_buckets = strcmp(request->path, "/") == 0;
    /* A client that puts the bucket in the host's name would take the buckets for an empty page. */
    if (lists_buckets && request->params.count)
        return td_s3_fail(request, err, TD_S3_NO_SUCH_BUCKET,
                          "the path names no bucket; have the client use path style, as in "
                          "http://HOST/" TD_S3_BUCKET "?list-type=2");
    page p = {.request = request};
    td_status status = TD_OK;
    if (lists_buckets)
        td_buffer_puts(
            &p.xml, TD_XML_DECLARATION
            "<ListAllMyBucketsResult" NAMESPACE "><Owner><ID>tensord</ID>"
            "<DisplayName>tensord</DisplayName></Owner><Buckets><Bucket><Name>" TD_S3_BUCKET
            "</Name><CreationDate>2000-01-01T00:00:00.000Z</CreationDate></Bucket>"
            "</Buckets></ListAllMyBucketsResult>\n");
    else if (td_request_param(request, "location").data)
        td_buffer_puts(&p.xml, TD_XML_DECLARATION "<LocationConstraint" NAMESPACE "/>\n");
    else if (strcmp(request->method, MHD_HTTP_METHOD_HEAD) != 0)
        status = write_page(&p, err);
    td_buffer_free(&p.items);
    if (status == TD_OK)
        return td_respond_xml(request, &p.xml, err);
    td_buffer_free(&p.xml);
    return status;
}
