"""Requests race each other, rescans, SIGHUP and changing files. `./run race` runs this under
ThreadSanitizer, whose first report ends the daemon and so fails the test."""

import signal

import pytest

from faults.load import Load, holdings, wait_until_idle
from faults.questions import KINDS
from faults.shelf import CHANGES, Shelf

ENV = {"TSAN_OPTIONS": "halt_on_error=1"}
SMALL_CACHES = ["--staging-cache", "1M", "--stats-cache", "8K"]


def begin(load):
    load.add_clients(6)
    load.add_changes(CHANGES, pause=0.03)
    load.add_rescans(pause=0.01)
    load.add_vanishing_clients(pause=0.01)
    load.repeat("hangups", lambda _: load.daemon.process.send_signal(signal.SIGHUP), pause=0.02)


@pytest.mark.parametrize("caches", [[], SMALL_CACHES], ids=["cached", "evicting"])
def test_requests_race_rescans_and_changes(serve, tmp_path, caches):
    shelf = Shelf(tmp_path)
    daemon = serve(tmp_path, "--workers", 4, "--rescan-interval", 0, *caches, env=ENV)
    idle = holdings(daemon)
    with Load(daemon, shelf) as load:
        begin(load)
        load.until(40, "changes", "rescans", "hangups", *(kind.__name__ for kind in KINDS))
    wait_until_idle(daemon, idle)
