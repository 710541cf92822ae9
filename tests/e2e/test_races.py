"""Requests race each other, rescans, reloads and changing files. `./run race` runs this under
ThreadSanitizer, whose first report ends the daemon and so fails the test."""

import pytest

from faults.load import Load, holdings, wait_until_idle
from faults.questions import KINDS
from faults.shelf import CHANGES, Shelf

ENV = {"TSAN_OPTIONS": "halt_on_error=1"}
CRAMPED = ["--staging-cache", "1M", "--stats-cache", "8K", "--max-conversions", 2]


@pytest.mark.parametrize("limits", [[], CRAMPED], ids=["roomy", "cramped"])
def test_requests_race_rescans_and_changes(serve, tmp_path, limits):
    shelf = Shelf(tmp_path / "models")
    flags = ["--workers", 4, "--rescan-interval", 0, "--access-log", tmp_path / "log", *limits]
    daemon = serve(shelf.root, *flags, env=ENV)
    idle = holdings(daemon)
    with Load(daemon, shelf) as load:
        load.add_clients(6)
        load.add_changes(CHANGES, every=15)
        load.add_operator(pause=0.02)
        load.add_vanishing_clients(pause=0.01)
        load.until(20, "changes", "rescans", "reloads", *(kind.__name__ for kind in KINDS))
    wait_until_idle(daemon, idle)
