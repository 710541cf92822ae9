"""The machine's GPU, as the driver's own program reports it."""

import os
import shutil
import subprocess

_VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
# A daemon's environment with the GPU. The driver maps memory where AddressSanitizer keeps a gap.
WITH_GPU = {"CUDA_VISIBLE_DEVICES": _VISIBLE, "ASAN_OPTIONS": "exitcode=66:protect_shadow_gap=0"}
# The driver keeps a few MiB for a process that has only counted the GPUs. A context takes hundreds.
IDLE_MIB = 16


def _query(fields: str) -> "subprocess.CompletedProcess[str]":
    first = _VISIBLE.split(",")[0]
    command = ["nvidia-smi", "-i", first, f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    return subprocess.run(command, capture_output=True, text=True, timeout=30)


def card() -> str | None:
    """Its name and its driver's version, or None if there is no GPU."""
    if not _VISIBLE or not shutil.which("nvidia-smi"):
        return None
    answer = _query("name,driver_version")
    return None if answer.returncode else answer.stdout.strip().replace(", ", ", driver ")


def used_mib() -> int:
    """By all processes together, because the driver does not know a container's process ids."""
    return int(_query("memory.used").stdout)
