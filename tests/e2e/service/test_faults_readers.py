"""Calls fail during a scan of so many new files that threads read them."""

import contextlib
import os

import pytest

from faults.injector import ALLOCATION, FAULTS, Injector
from faults.samples import W
from support.daemon import is_sanitized
from support.files import write_safetensors


def listing(daemon):
    return {
        id: model | {"revision": None, "modified": None} for id, model in daemon.models().items()
    }


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
@pytest.mark.slow
def test_a_scan_lists_each_model_or_says_what_failed(serve, tmp_path, fault):
    if fault.kind == ALLOCATION and is_sanitized():
        pytest.skip("AddressSanitizer aborts when it has no memory to start a thread")
    paths = [write_safetensors(tmp_path / f"m/{n}.safetensors", {"w": W}) for n in range(28)]
    injector = Injector(tmp_path / "plan")
    daemon = serve(tmp_path / "m", "--watch", "false", "--rescan-interval", 0, env=injector.env)
    right, failures = listing(daemon), 0
    cause = "out of memory" if fault.kind == ALLOCATION else os.strerror(fault.errnum)

    for number in injector.numbers():
        for path in paths:
            os.utime(path, (number, number))
        with contextlib.suppress(ConnectionError), injector.failing(fault, number):
            daemon.request("POST", "/rescan")
        seen = listing(daemon)
        wrong = [model for id, model in seen.items() if model != right.get(id)]
        assert all(cause in str(model) for model in wrong), number
        assert wrong or seen == right, number
        failures += bool(wrong) or daemon.metric("tensord_scans_failed_total") > 0
        daemon.rescan()
        assert listing(daemon) == right, number
    assert failures
