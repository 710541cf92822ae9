"""Measuring what a request costs, and inputs that come in any size."""

from collections.abc import Mapping
from pathlib import Path

from support.daemon import Daemon
from support.files import Raw, write_safetensors

ONE = Raw("U8", (1,), b"x")
MAX_RATIO, CPU_NOISE = 3, 0.001


def request_cost(
    daemon: Daemon, path: str, status: int, headers: Mapping[str, str] | None = None
) -> float:
    """The CPU seconds of a request that has been made before: the least of five."""
    costs = []
    for _ in range(6):
        before = daemon.cpu_seconds()
        assert daemon.get(path, headers).status == status
        costs.append(daemon.cpu_seconds() - before)
    return min(costs[1:])


def read_cost(daemon: Daemon, path: str, method: str = "GET") -> int:
    """The bytes that the daemon reads for a request that succeeds."""
    daemon.models()  # waits for the first scan
    before = daemon.bytes_read()
    daemon.request(method, path).ok()
    return daemon.bytes_read() - before


def assert_about_as_cheap(cpu_seconds: float, reference: float) -> None:
    assert cpu_seconds < MAX_RATIO * reference + CPU_NOISE, (cpu_seconds, reference)


def write_experts(root: Path, layers: int) -> Path:
    parts = [f"experts.{e}.{p}_proj.weight" for e in range(50) for p in ("up", "down")]
    names = [f"model.text.layers.{layer}.{part}" for layer in range(layers) for part in parts]
    return write_safetensors(root / "m.safetensors", dict.fromkeys(["head.weight", *names], ONE))


def write_models(root: Path, count: int, pattern: str = "org/m{}/model.safetensors") -> Path:
    for number in range(count):
        write_safetensors(root / pattern.format(number), {"w": ONE})
    return root
