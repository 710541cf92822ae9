"""Other people's programs, which a machine may lack."""

import os
import shutil
import subprocess

from conftest import lacking


def need_program(name):
    path = shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin:/sbin")
    return path or lacking("programs", f"{name} is missing; CI=true ./run test installs it")


def run(program, *args, **options):
    """Runs a program that must succeed."""
    command = [need_program(str(program)), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done
