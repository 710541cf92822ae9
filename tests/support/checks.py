"""For scripts that run many checks in one process, to import torch and transformers only once."""

import json
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path

import torch


def run_checks(checks: Mapping[str, Callable[[], object]], results: str) -> None:
    """Writes, for each name, what its check raised, or null."""
    torch.set_num_threads(1)
    raised: dict[str, str | None] = dict.fromkeys(checks)
    for name, check in checks.items():
        torch.manual_seed(0)
        try:
            check()
        except Exception:
            raised[name] = traceback.format_exc()
    Path(results).write_text(json.dumps(raised))
