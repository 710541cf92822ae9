"""A script on two gloo ranks. Each reaches the daemon through a proxy of its own, which counts."""

import contextlib
import json
import os
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from support.daemon import ROOT, Daemon, environment
from support.proxy import Exchange, Proxy

# Nothing may leave the machine: these stop telemetry, and the look-up of its public address.
LOOPBACK_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
}


@dataclass
class Rank:
    raised: dict[str, str | None]  # by each check
    exchanges: list[Exchange]

    def received(self, folder: str) -> int:
        """The bytes of every answer about the models in that folder."""
        return sum(
            len(e.body)
            for e in self.exchanges
            if unquote(e.target).startswith(f"/models/{folder}/")
        )


def run_ranks(
    python: object, script: Path, daemon: Daemon, served: Path, scratch: Path, **env: str
) -> list[Rank]:
    """`scratch` is on the script's path, and `served` is its argument."""
    inherited = {k: v for k, v in environment().items() if not k.startswith("HF_")}
    paths = os.pathsep.join(map(str, [ROOT / "tests", ROOT / "core/client", scratch]))
    with contextlib.ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(daemon.port)) for _ in range(2)]
        processes = []
        for rank, proxy in enumerate(proxies):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
            own |= {"HF_ENDPOINT": f"{proxy.url}/hf", "HF_HOME": str(scratch / f"home{rank}")}
            own |= {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
            command = [str(python), str(script), str(served)]
            all_env = inherited | LOOPBACK_ONLY | own | env
            processes.append(subprocess.Popen(command, env=all_env, cwd=scratch))
            stack.callback(processes[-1].kill)
        assert [process.wait(900) for process in processes] == [0, 0]
    return [
        Rank(json.loads((scratch / f"rank{rank}.json").read_text()), proxy.exchanges)
        for rank, proxy in enumerate(proxies)
    ]


def report(checks: Mapping[str, Callable[[], Any]]) -> None:
    """The script's part: it runs the checks, and writes what each raised."""
    raised: dict[str, str | None] = dict.fromkeys(checks)
    for name, check in checks.items():
        try:
            check()
        except BaseException:  # as torch's CheckpointException is
            raised[name] = traceback.format_exc()
            print(raised[name], file=sys.stderr)
    Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(raised))
