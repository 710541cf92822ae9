"""Requests race each other, rescans, reloads and changing files. `./run race` runs this under
ThreadSanitizer, whose first report ends the daemon and so fails the test."""

import os
import signal

import pytest

from faults.load import Load, holdings, wait_until_idle
from faults.questions import KINDS
from faults.shelf import CHANGES, SAFE_FOR_SENDFILE, Shelf
from support import quantized
from support.numbers import converted

# Without io_sync=0, reads and writes on descriptors would count as locks, and hide most races.
ENV = {"TSAN_OPTIONS": "halt_on_error=1:io_sync=0"}
CRAMPED = ["--staging-cache", "1M", "--stats-cache", "8K", "--max-conversions", 2]


@pytest.mark.parametrize(
    ("settings", "changes"),
    [([], CHANGES), (CRAMPED, CHANGES), (["--sendfile=true"], SAFE_FOR_SENDFILE)],
    ids=["roomy", "cramped", "sendfile"],
)
def test_requests_race_rescans_and_changes(serve, tmp_path, settings, changes):
    shelf = Shelf(tmp_path / "models")
    flags = ["--workers", 4, "--rescan-interval", 0, "--access-log", tmp_path / "log", *settings]
    daemon = serve(shelf.root, *flags, env=ENV)
    idle = holdings(daemon)
    with Load(daemon) as load:
        load.add_clients(shelf, 6)
        load.add_changes(shelf, changes, every=15)
        load.add_operator(pause=0.02)
        load.add_vanishing_clients(pause=0.01)
        load.until(20, "changes", "rescans", "reloads", *(kind.__name__ for kind in KINDS))
    wait_until_idle(daemon, idle)


def test_requests_race_new_tokens_and_the_first_decoding_of_a_model(serve, tmp_path):
    layer, tokens, kept = quantized.gptq((8, 64), group=32), tmp_path / "tokens", "k" * 32
    models = layer.write(tmp_path / "models")
    tokens.write_text(kept)
    daemon = serve(models, "--token-file", tokens, "--watch", "false", env=ENV)

    def rotate(rng):
        scope = rng.choice(["", "models=*", "models=model*"])
        (tmp_path / "new").write_text(f"{rng.randbytes(16).hex()}\n{kept} {scope}\n")
        (tmp_path / "new").rename(tokens)
        os.utime(models / "config.json")
        daemon.process.send_signal(signal.SIGHUP)

    def client(connection):
        def step(_):
            headers = {"Authorization": f"Bearer {kept}"}
            connection.request("GET", "/models/model/tensors/l.weight?dtype=f32", None, headers)
            response = connection.getresponse()
            body = response.read()
            assert response.status == 409 or body == converted(layer.values, "f32"), body[:300]

        return step

    with Load(daemon) as load:
        for _ in range(4):
            load.repeat("requests", client(load.connect()))
        load.repeat("rotations", rotate, pause=0.02)
        load.until(50, "rotations", "requests")
