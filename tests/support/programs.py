"""Other people's programs and libraries, which a machine may lack."""

import os
import shutil
import subprocess
from typing import Any, NoReturn

import pytest


def lacking(what: str, reason: str) -> NoReturn:
    """Skips, unless TD_REQUIRE lists the thing."""
    if what in os.environ.get("TD_REQUIRE", "").split(","):
        pytest.fail(f"{what} is required here: {reason}")
    pytest.skip(f"no {what}: {reason}")


def need_program(name: str) -> str:
    path = shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin:/sbin")
    return path or lacking("programs", f"{name} is missing; CI=true ./run test installs it")


def run(program: object, *args: object, **options: Any) -> "subprocess.CompletedProcess[str]":
    """Runs a program that must succeed."""
    command = [need_program(str(program)), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done
