"""The instruction sets that the daemon must be able to use here, by the system's own account."""

import platform
from collections.abc import Callable
from pathlib import Path

from support.daemon import Daemon


def _present() -> list[str]:
    if platform.machine() == "aarch64":
        return ["scalar", "neon"]
    avx2 = {"avx2", "f16c", "fma", "bmi1", "bmi2"}
    avx512 = avx2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"scalar": set(), "avx2": avx2, "avx512": avx512}
    return [isa for isa, needed in needs.items() if needed <= flags]


ISAS = _present()


def daemon_on(serve: Callable[..., Daemon], isa: str, path: Path) -> Daemon:
    daemon = serve(path, "--device", "cpu", env={"TENSORD_ISA": isa})
    assert daemon.get("/info").json()["isa"] == isa
    return daemon
