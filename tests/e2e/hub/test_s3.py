"""The S3 face: its listings against a sorted list of what is on disk, and its refusals."""

import datetime
import hashlib
import hmac
import json
import random
import re
import socket
from pathlib import Path
from unittest import mock
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.exceptions import ClientError

from support import s3
from support.daemon import Daemon, is_sanitized, wait_until
from support.hub import EMBEDDER, PIPELINE, PLAIN, weights, write
from support.tokens import bearer, token, write_tokens

OLD, NEW = "1a" * 20, "2b" * 20
ODD = "odd/<a> &amp; 'b' \"c\"+%41\r\n]]>.safetensors"
# In the order of their keys, "a-b/" and "a.b/" come before "a/".
NAMES = ["a", "a-b", "a-b-c", "a.b", "a0", "a/b", "a/b-c", "a/b.d", "b/a", "b/a-1", "b-c/a", "ab"]
FILES = {
    f"{repo}/{name}": data
    for repo, files in (dict.fromkeys(NAMES, PLAIN) | {"b/st": EMBEDDER, "sd": PIPELINE}).items()
    for name, data in files.items()
    if "deep" not in name  # which would be a repo of its own too
} | {ODD: weights(5)}
CACHE = {
    "refs/main": NEW.encode(),
    "refs/v1": OLD.encode(),
    "refs/refs/pr/1": OLD.encode(),
    f"snapshots/{OLD}/model.safetensors": weights(1),
    f"snapshots/{NEW}/model.safetensors": weights(2),
}
KEYS = FILES | {"c/m/model.safetensors": weights(2)}
KEY = "a/model.safetensors"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write(tmp_path_factory.mktemp("models"), FILES | {"b/torn/model.safetensors": b"torn"})
    write(root / "models--c--m", CACHE)
    return root


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    path = write_tokens(tmp_path_factory.mktemp("tokens") / "tokens", {"ci": None, "b": "b/a/*"})
    with path.open("a") as file:
        file.write(f"a-secret-of-20-chars name=ci\n{token('bare')}\n")
    return path


@pytest.fixture(scope="module")
def daemon(root, tokens):
    with Daemon(root, "--token-file", tokens, "--idle-timeout", 86400) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def bucket(daemon):
    return s3.client(daemon, "ci")


def listed(client, operation="list_objects_v2", size=1000, **query):
    found = []
    for page in client.get_paginator(operation).paginate(
        Bucket="repos", PaginationConfig={"PageSize": size}, **query
    ):
        keys = [item["Key"] for item in page.get("Contents", [])]
        items = sorted(keys + [item["Prefix"] for item in page.get("CommonPrefixes", [])])
        assert keys == sorted(keys) and page.get("KeyCount", len(items)) == len(items)
        assert len(items) == size if page["IsTruncated"] else len(items) <= size
        found += items
    return found


def as_s3_lists(prefix, delimiter, after):
    def grouped(key):
        at = key.find(delimiter, len(prefix)) if delimiter else -1
        return key if at < 0 else key[: at + len(delimiter)]

    return sorted({grouped(key) for key in KEYS if key.startswith(prefix) and grouped(key) > after})


def refusal(call, **arguments):
    with pytest.raises(ClientError) as caught:
        call(**{"Bucket": "repos"} | arguments)
    response = caught.value.response
    return response["ResponseMetadata"]["HTTPStatusCode"], response["Error"]["Code"]


def error_of(answer):
    assert answer.headers["Content-Type"] == "application/xml"
    error = ElementTree.fromstring(answer.body)
    assert error.tag == "Error" and error.findtext("Message")
    return answer.status, error.findtext("Code")


# ---- Listing and fetching ----


def test_every_key_is_listed_and_can_be_fetched(bucket):
    contents = bucket.list_objects_v2(Bucket="repos")["Contents"]
    assert [item["Key"] for item in contents] == sorted(KEYS)
    for item in contents:
        got = bucket.get_object(Bucket="repos", Key=item["Key"], IfMatch=item["ETag"])
        assert got["Body"].read() == KEYS[item["Key"]]
        assert (got["ContentLength"], got["LastModified"]) == (item["Size"], item["LastModified"])
        assert re.fullmatch('"[0-9a-f]{32}-1"', item["ETag"])


@pytest.mark.parametrize(
    ("operation", "start"), [("list_objects", "Marker"), ("list_objects_v2", "StartAfter")]
)
def test_any_listing_in_any_pages(serve, tmp_path, operation, start):
    write(tmp_path / "models--c--m", CACHE)
    client, rng = s3.client(serve(write(tmp_path, FILES)), None), random.Random(start)
    starts = sorted({key[:length] for key in KEYS for length in (*range(9), 99)})
    assert listed(client, operation, 1) == sorted(KEYS)
    for _ in range(150):
        prefix = rng.choice(["", rng.choice(starts)[:3], rng.choice(starts)])
        delimiter = rng.choice(["", "/", "/", "-", "/c", "b"])
        after = rng.choice(["", rng.choice(starts), rng.choice(starts) + rng.choice("-./0@")])
        query = {"Prefix": prefix, "Delimiter": delimiter, start: after}
        got = listed(client, operation, rng.choice([2, 7, 1000]), **query)
        assert got == as_s3_lists(prefix, delimiter, after), query


@pytest.mark.parametrize("revision", ["v1", OLD, "refs/pr/1"])
def test_a_revision_is_listed_only_under_its_own_prefix(bucket, revision):
    key = f"c/m@{revision}/model.safetensors"
    for prefix in (f"c/m@{revision}", f"c/m@{revision}/", key):
        assert listed(bucket, Prefix=prefix) == [key]
    assert bucket.get_object(Bucket="repos", Key=key)["Body"].read() == weights(1)
    assert listed(bucket, Prefix="c/m") == ["c/m/model.safetensors"]
    assert listed(bucket, Prefix="c/", StartAfter=f"c/m@{revision}/a") == []


def test_listing_a_revision_that_the_repo_lacks_says_so(daemon, bucket):
    for prefix in ("c/m@v9/", "c/m@v9/model", "c/m@v1:merged/", "a@v9/"):
        answer = daemon.get("/repos", bearer("ci"), prefix=prefix)
        assert error_of(answer) == (404, "NoSuchKey") and b"has no revision" in answer.body
    assert listed(bucket, Prefix="c/m@v") == listed(bucket, Prefix="c/none@v1/") == []
    assert listed(s3.client(daemon, "b"), Prefix="c/m@v9/") == []  # which cannot see the repo


def test_a_files_name_may_look_like_a_revision(serve, tmp_path):
    files = {"m/w@2x.safetensors": weights(), "m/sub@1/config.json": b"{}"}
    client = s3.client(serve(write(tmp_path, files)), None)
    for prefix in {key[:length] for key in files for length in range(len(key) + 1)}:
        assert listed(client, Prefix=prefix) == sorted(k for k in files if k.startswith(prefix))


def test_a_broken_repo_is_an_error_to_those_who_name_it(bucket):
    assert "b/torn/" in listed(bucket, Prefix="b/", Delimiter="/")
    assert refusal(bucket.list_objects_v2, Prefix="b/torn/") == (422, "InvalidObjectState")
    assert refusal(bucket.get_object, Key="b/torn/model.safetensors")[0] == 422


def test_a_page_opens_only_its_own_repos(serve, tmp_path):
    write(tmp_path, {f"r{n:03}/model.safetensors": weights() for n in range(120)})
    daemon = serve(tmp_path, "--watch=false", "--rescan-interval", 0)
    daemon.models()
    for n in (*range(100), *range(110, 120)):  # opening any of these would cause a scan
        (tmp_path / f"r{n:03}/model.safetensors").unlink()
    page = s3.client(daemon, None).list_objects_v2(Bucket="repos", StartAfter="r100", MaxKeys=5)
    assert page["Contents"][-1]["Key"] == "r104/model.safetensors"
    assert daemon.metric("tensord_scans_total") == 1


def test_names_stay_text(daemon, serve, tmp_path):
    page = ElementTree.fromstring(daemon.get("/repos", bearer("ci"), prefix=ODD).ok())
    assert page.findtext("{*}Prefix") == page.findtext("{*}Contents/{*}Key") == ODD
    answer = daemon.get("/repos/a/%3C/Message%3E%26%01%FF%EF%BF%BF", bearer("ci"))
    assert "'</Message>&\ufffd\ufffd\ufffd'" in ElementTree.fromstring(answer.body)[1].text

    other = serve(write(tmp_path, {"m/\x01.safetensors": weights()}))
    page = ElementTree.fromstring(other.get("/repos").ok())
    assert page.findtext("{*}Contents/{*}Key") == "m/\ufffd.safetensors"
    assert listed(s3.client(other, None)) == ["m/\x01.safetensors"]


@pytest.mark.parametrize("name", ["\x01", "\ufffe"])
def test_no_marker_is_altered_to_fit_xml(serve, tmp_path, name):
    keys = [f"m/{start}.safetensors" for start in (name, "\U0001f600")]
    daemon = serve(write(tmp_path, dict.fromkeys(keys, weights())))
    answer = daemon.get("/repos?max-keys=1")
    assert error_of(answer) == (400, "InvalidArgument") and b"encoding-type=url" in answer.body
    assert listed(s3.client(daemon, None), "list_objects", 1) == keys


def test_the_bucket_and_the_page_share_a_path(daemon, bucket, serve, root):
    for client in (bucket, s3.client(serve(root), None), s3.client(serve(root), "anyone")):
        assert [found["Name"] for found in client.list_buckets()["Buckets"]] == ["repos"]
        assert client.get_bucket_location(Bucket="repos")["LocationConstraint"] is None
        client.head_bucket(Bucket="repos")
    assert daemon.get("/").headers["Content-Type"].startswith("text/html")


@pytest.mark.parametrize("query", ["list-type=2&prefix=a/", "delimiter=/", "location"])
def test_a_bucket_in_the_hosts_name_is_refused_and_not_taken_for_empty(daemon, query):
    request = AWSRequest("GET", f"http://repos.localhost/?{query.replace('/', '%2F')}")
    S3SigV4Auth(Credentials("ci", token("ci")), "s3", "us-east-1").add_auth(request)
    answer = daemon.get(f"/?{query}", dict(request.headers) | {"Host": "repos.localhost"})
    assert error_of(answer) == (404, "NoSuchBucket") and b"path style" in answer.body


def test_ranges_and_conditions(bucket):
    got = bucket.get_object(Bucket="repos", Key=KEY, Range="bytes=5-99999")
    assert got["Body"].read() == weights()[5:100000]
    before = got["LastModified"] - datetime.timedelta(seconds=1)
    bucket.head_object(Bucket="repos", Key=KEY, IfUnmodifiedSince=got["LastModified"])
    for arguments, expected in [
        ({"IfMatch": '"other"'}, (412, "PreconditionFailed")),
        ({"IfUnmodifiedSince": before}, (412, "PreconditionFailed")),
        ({"IfNoneMatch": got["ETag"]}, (304, "304")),
        ({"Range": "bytes=9999999-"}, (416, "InvalidRange")),
    ]:
        assert refusal(bucket.get_object, Key=KEY, **arguments) == expected


# ---- Refusals ----


def test_what_is_missing_or_not_served(daemon, bucket):
    for key in ["a", "a/", "b/a", "a/none", "none/x", "a@v9/config.json", "sd/unet", "a/../a0/x"]:
        assert refusal(bucket.get_object, Key=key) == (404, "NoSuchKey"), key
    for name in ["other", "models", "healthz"]:
        assert refusal(bucket.list_objects_v2, Bucket=name) == (404, "NoSuchBucket")
        assert refusal(bucket.get_object, Bucket=name, Key=KEY) == (404, "NoSuchBucket")
    assert refusal(bucket.get_object, Key=KEY, PartNumber=2) == (501, "NotImplemented")
    assert refusal(bucket.get_object, Key=KEY, VersionId="1") == (501, "NotImplemented")
    assert refusal(bucket.get_bucket_acl) == (501, "NotImplemented")
    for query in ["max-keys=-1", "list-type=2&continuation-token=x", "prefix=%FF", "prefix=%"]:
        assert error_of(daemon.get("/repos?" + query, bearer("ci"))) == (400, "InvalidArgument")


def test_no_write_is_accepted(bucket, serve, root):
    for client in (bucket, s3.client(serve(root), None)):
        for call, arguments in [
            (client.put_object, {"Key": KEY, "Body": b"x"}),
            (client.put_object, {"Key": KEY, "Body": bytes(3 << 20)}),
            (client.delete_object, {"Key": KEY}),
            (client.delete_objects, {"Delete": {"Objects": [{"Key": KEY}]}}),
            (client.create_multipart_upload, {"Key": KEY}),
            (client.create_bucket, {"Bucket": "other"}),
        ]:
            assert refusal(call, **arguments) == (403, "AccessDenied")


def test_overload_asks_the_client_to_slow_down(serve, root):
    daemon = serve(root, "--max-connections", 1)
    with socket.create_connection((daemon.host, daemon.port)) as holder:
        holder.sendall(b"GET /healthz HTTP/1.1\r\n")
        assert error_of(daemon.get("/repos/" + KEY)) == (503, "SlowDown")


# ---- Signatures ----


def signed_at(minutes):
    when = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=minutes)
    return mock.patch("botocore.auth.get_current_datetime", return_value=when)


def presign(client, seconds=60, key=KEY):
    return client.generate_presigned_url("get_object", {"Bucket": "repos", "Key": key}, seconds)


def test_keys(daemon):
    for name, secret, expected in [
        (None, None, (403, "AccessDenied")),
        ("nobody", token("ci"), (403, "InvalidAccessKeyId")),
        ("unnamed", token("ci"), (403, "SignatureDoesNotMatch")),
        ("ci", token("b"), (403, "SignatureDoesNotMatch")),
        ("b", None, (404, "NoSuchKey")),
    ]:
        assert refusal(s3.client(daemon, name, secret).get_object, Key=KEY) == expected
    assert listed(s3.client(daemon, "b")) == ["b/a/config.json", "b/a/model.safetensors"]
    for name, secret in [("ci", "a-secret-of-20-chars"), ("unnamed", token("bare"))]:
        assert listed(s3.client(daemon, name, secret)) == sorted(KEYS)


@pytest.mark.parametrize("length", [59, 60, 61])
def test_secrets_around_the_length_at_which_hmac_hashes_its_key(serve, root, tmp_path, length):
    (tmp_path / "tokens").write_text("x" * length + " name=ci")
    daemon = serve(root, "--token-file", tmp_path / "tokens")
    s3.client(daemon, "ci", "x" * length).head_bucket(Bucket="repos")


def test_a_signature_covers_its_whole_request(daemon):
    path, extra = "/repos/c/m@v1/model.safetensors", {"Range": "bytes=0-9", "X-Note": "a   b"}
    request = AWSRequest("GET", f"{daemon.url}{path}?x-id=a%20b", extra)
    S3SigV4Auth(Credentials("ci", token("ci")), "s3", "anywhere").add_auth(request)
    headers, target = dict(request.headers), path + "?x-id=a%20b"
    assert daemon.get(target, headers).body == daemon.get(daemon.url + target, headers).body
    assert daemon.get(target, headers).body == weights(1)[:10]

    wrong = (403, "SignatureDoesNotMatch")
    for other in (path, target + "&x-id=c", target.replace("v1", "main")):
        assert error_of(daemon.get(other, headers)) == wrong
    for change in ({"Range": "bytes=0-"}, {"Host": "localhost"}, {"X-Amz-Content-SHA256": "x"}):
        assert error_of(daemon.get(target, headers | change)) == wrong
    assert daemon.request("HEAD", target, headers).status == 403
    given = headers["Authorization"]
    for old, new in [("host;", ""), ("/s3/", "/ec2/"), ("ci/2", "ci/1"), (given[-9:], "")]:
        changed = headers | {"Authorization": given.replace(old, new)}
        assert error_of(daemon.get(target, changed)) == (400, "AuthorizationHeaderMalformed")


@pytest.mark.parametrize(("minutes", "status"), [(0, 200), (-16, 403)])
def test_the_time_may_be_in_the_date_header(daemon, minutes, status):
    request = AWSRequest("GET", daemon.url + "/repos", {"Date": ""})
    with signed_at(minutes):
        S3SigV4Auth(Credentials("ci", token("ci")), "s3", "us-east-1").add_auth(request)
    assert "X-Amz-Date" not in request.headers
    assert daemon.get("/repos", dict(request.headers)).status == status


def test_clocks_may_differ_by_a_quarter_of_an_hour(bucket):
    for sign in (-1, 1):
        with signed_at(sign * 14):
            bucket.head_bucket(Bucket="repos")
        with signed_at(sign * 16):
            assert refusal(bucket.list_objects_v2) == (403, "RequestTimeTooSkewed")


def test_presigned_urls(daemon, bucket):
    url = presign(bucket)
    assert daemon.get(url).ok() == weights()
    assert daemon.get(url, {"Range": "bytes=-5"}).body == weights()[-5:]
    assert daemon.get(presign(bucket, key=ODD)).ok() == KEYS[ODD]
    for old, new in [("/a/", "/ab/"), ("Expires=60", "Expires=61")]:
        assert error_of(daemon.get(url.replace(old, new))) == (403, "SignatureDoesNotMatch")
    malformed = (400, "AuthorizationQueryParametersError")
    assert error_of(daemon.get(presign(bucket, 604801))) == malformed
    assert error_of(daemon.get(url.replace("X-Amz-Expires", "X-Amz-Other"))) == malformed
    with signed_at(-60):
        assert daemon.get(presign(bucket, 3700)).ok() == weights()
        assert error_of(daemon.get(presign(bucket, 3500))) == (403, "AccessDenied")
    with signed_at(60):
        assert error_of(daemon.get(presign(bucket))) == (403, "RequestTimeTooSkewed")
    older = daemon.get(presign(s3.client(daemon, "ci", signature_version="s3")))
    assert error_of(older) == (403, "AccessDenied") and b"s3v4" in older.body


def dumped_memory(daemon):
    """What a core dump would hold of the memory that the daemon can write to."""
    process = Path(f"/proc/{daemon.process.pid}")
    maps = re.findall(
        r"^(\w+)-(\w+) rw.*?^VmFlags:(.*?)$", (process / "smaps").read_text(), re.M | re.S
    )
    with (process / "mem").open("rb", 0) as memory:
        for first, end, flags in maps:
            if " dd" not in flags:
                memory.seek(int(first, 16))
                yield memory.read(int(end, 16) - int(first, 16))


@pytest.mark.parametrize("secret", [token("ci"), "a-secret-of-20-chars"], ids=["long", "short"])
def test_no_key_is_in_the_log_or_in_a_core_dump(serve, root, tokens, tmp_path, secret):
    log = tmp_path / "log"
    daemon = serve(root, "--token-file", tokens, "--access-log", log, "--access-log-format", "json")
    daemon.reload()
    url = presign(s3.client(daemon, "ci", secret))
    daemon.get(url, {"Referer": url}).ok()
    daemon.get(presign(s3.client(daemon, secret, "ci")))  # the two keys, swapped
    wait_until(lambda: log.read_text().count("\n") == 2)
    query = parse_qs(urlsplit(url).query)
    assert json.loads(log.read_text().splitlines()[0])["token"] == "ci"
    assert not re.search(f"{secret}|{query['X-Amz-Signature'][0]}", log.read_text() + daemon.log)
    if is_sanitized():  # its shadow memory is too large to read
        return

    daemon = serve(root, "--token-file", tokens)
    daemon.reload()
    daemon.get(presign(s3.client(daemon, "ci", secret))).ok()
    key = b"AWS4" + secret.encode()
    keys = [hashlib.sha256(key).digest() if len(key) > 64 else key]
    for part in query["X-Amz-Credential"][0].split("/")[1:]:
        keys.append(hmac.digest(keys[-1], part.encode(), "sha256"))
    padded = [bytes(byte ^ pad for byte in key) for key in keys for pad in (0, 0x36, 0x5C)]
    memory = b"".join(dumped_memory(daemon))
    assert hashlib.sha256(secret.encode()).digest() in memory
    assert [key for key in [secret.encode(), *padded] if key in memory] == []
