"""The systemd units, judged by systemd's own tools."""

import os
import re
import shlex
import signal
import subprocess

import numpy as np
import pytest
import safetensors.numpy

from support.daemon import BUILD, ROOT, environment, wait_until
from support.programs import need_program, run

pytestmark = pytest.mark.external

SERVICE = ROOT / "deploy/tensord.service"


def test_the_installed_units_verify(tmp_path):
    run("cmake", "--install", BUILD, "--prefix", tmp_path)
    units = sorted((tmp_path / "lib/systemd/system").iterdir())
    assert [unit.name for unit in units] == ["tensord.service", "tensord.socket"]
    need_program("man")
    env = os.environ | {"MANPATH": str(tmp_path / "share/man")}
    # A misspelt directive is only a warning.
    assert "tensord" not in run("systemd-analyze", "verify", *units, env=env).stderr


def test_a_reload_is_checked_without_the_credentials(tmp_path):
    run("cmake", "--install", BUILD, "--prefix", tmp_path)
    unit = (tmp_path / "lib/systemd/system/tensord.service").read_text().replace("\\\n", " ")
    check = shlex.split(re.search(r"(?m)^ExecReload=(.*check-config.*)", unit)[1])
    settings = tmp_path / "etc/tensord/tensord.ini"
    settings.write_text("listen = 0.0.0.0:8470\n")
    run(*check, env=environment())
    settings.write_text("lisen = 0.0.0.0:8470\n")
    assert subprocess.run(check, env=environment()).returncode == 2


@pytest.mark.parametrize("minors", [[], [0, 1, 12]])
def test_the_node_of_each_gpu_is_made(tmp_path, minors):
    for minor in minors:
        (tmp_path / f"0000:{minor:02}:00.0").mkdir()
        facts = f"IRQ:   \t\t 77\nDevice Minor: \t {minor}\nGPU Excluded:\t No\n"
        (tmp_path / f"0000:{minor:02}:00.0/information").write_text(facts)
    (tmp_path / "nvidia-modprobe").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "nvidia-modprobe").chmod(0o755)
    unit = SERVICE.read_text().replace("\\\n", " ").replace("/proc/driver/nvidia/gpus", ".")
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    calls = "".join(
        subprocess.check_output(shlex.split(command), env=env, cwd=tmp_path, text=True)
        for command in re.findall(r"(?m)^ExecStartPre=-\+(.*)", unit)
    )
    # With --unified-memory, a number is the minor of /dev/nvidia-uvm. 255 is /dev/nvidiactl.
    assert calls.replace("--create-nvidia-device-file=", "").splitlines() == [
        "255",
        "--unified-memory 0",
        *(["0 1 12"] if minors else []),
    ]


def test_the_exposure_is_at_most_2():
    run("systemd-analyze", "security", "--offline=true", "--threshold=20", SERVICE)


def allowed_calls():
    listing = run("systemd-analyze", "syscall-filter").stdout
    groups = {
        name: re.findall(r"(?m)^    ([@\w-]+)$", body)
        for name, body in re.findall(r"(?m)^(@\S+)\n((?:    .*\n)+)", listing)
    }

    def expand(names):
        return {call for n in names for call in (expand(groups[n]) if n[0] == "@" else [n])}

    allowed = set()
    for deny, names in re.findall(r"(?m)^SystemCallFilter=(~?)(.*)", SERVICE.read_text()):
        allowed = allowed - expand(names.split()) if deny else allowed | expand(names.split())
    return allowed


def test_the_filter_allows_every_call_that_the_daemon_makes(serve, tmp_path):
    models, trace = tmp_path / "models", tmp_path / "trace"
    models.mkdir()
    safetensors.numpy.save_file({"w": np.ones((2048, 1024), "f4")}, models / "m.safetensors")
    # With -D the daemon stays our child. LeakSanitizer cannot work under a tracer.
    strace = [need_program("strace"), "-D", "-f", "-o", str(trace)]
    flags = ["--demo", "--sendfile=true"]
    daemon = serve(models, *flags, wrapper=strace, env={"ASAN_OPTIONS": "detect_leaks=0"})
    for route in ["tensors/w", "tensors/w?rows=1,9", "export?dtype=bf16", "stats", "metadata"]:
        daemon.get(f"/models/m/{route}").ok()
    daemon.get("/info").ok()
    daemon.process.send_signal(signal.SIGHUP)
    np.savez_compressed(models / "new.npz", a=np.arange(9))
    wait_until(lambda: daemon.tensor("new", "a").status == 200)
    daemon.stop()
    wait_until(lambda: re.search(rf"(?m)^{daemon.process.pid} +\+\+\+ exited", trace.read_text()))

    made = set(re.findall(r"(?m)^\d+ +(\w+)\(", trace.read_text()))
    assert {"sendfile", "inotify_add_watch", "sched_getaffinity", "exit_group"} <= made
    only_under_load = {"sched_getscheduler", "sched_setscheduler", "mincore", "fadvise64", "splice"}
    assert (made | only_under_load) - allowed_calls() == set()
    assert "chown" not in allowed_calls()
