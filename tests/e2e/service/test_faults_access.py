"""Each allocation fails in turn while a signature is checked and a scope is applied."""

import pytest

from faults.injector import FAULTS, Injector
from support import s3
from support.hub import EMBEDDER, PLAIN, write
from support.tokens import bearer, write_tokens


@pytest.mark.parametrize("label", ["allocation", "allocations"])
def test_a_scoped_listing_is_right_or_refused(serve, tmp_path, label):
    write(tmp_path / "models/open", EMBEDDER)
    write(tmp_path / "models/secret", PLAIN)
    tokens = write_tokens(tmp_path / "tokens", {"team": "open/[m2]*", "admin": None})
    injector = Injector(tmp_path / "plan")
    flags = ["--token-file", tokens, "--watch", "false", "--rescan-interval", 0]
    daemon = serve(tmp_path / "models", *flags, env=injector.env)
    url = s3.client(daemon, "team").generate_presigned_url("list_objects_v2", {"Bucket": "repos"})
    right, failures = daemon.get(url.partition("&X-Amz")[0], bearer("team")).ok(), 0
    assert b"open/2_Dense/" in right and b"secret" not in right and b"extras" not in right

    # The first signature is checked under a fault, since OpenSSL sets up its HMAC only then.
    for number in injector.numbers():
        daemon.request("POST", "/rescan", bearer("admin")).ok()  # so the scope is applied anew
        try:
            with injector.failing(FAULTS[label], number):
                answer = daemon.get(url)
        except ConnectionError:  # there was no memory for an error either
            answer = None
        assert not answer or answer.status == 503 or answer.ok() == right, number
        failures += not answer or answer.status == 503
    assert failures and daemon.get(url).ok() == right
