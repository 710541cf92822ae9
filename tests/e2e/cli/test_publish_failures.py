"""A reader of a store sees whole versions, whatever happens to a publisher."""

import errno
import os
import re
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from faults.injector import CHANGE, FAULTS, Fault, Injector
from support.daemon import BINARY, environment, stat_fields, tensord, wait_until
from support.hub import PLAIN, contents, rewrite, weights, write
from support.programs import run
from support.store import FOLDER, REPO, assert_tidy, publish, read

V1 = PLAIN
V2 = PLAIN | {"model.safetensors": weights(1), "1_Pooling/config.json": b"[]"}
V3 = PLAIN | {"model.safetensors": weights(2)}

MISHAPS = {
    "full disk": Fault(CHANGE, errno.ENOSPC),
    "kill": Fault(CHANGE, -signal.SIGKILL),
} | {name: FAULTS[name] for name in ("read", "open", "stat")}
PAUSE = Fault(CHANGE, -signal.SIGSTOP)
DURING_THE_COPY = 15  # the number of a call that changes the disk


@pytest.fixture
def injector(tmp_path):
    return Injector(tmp_path / "plan")


@pytest.fixture
def store(tmp_path):
    """It holds V1."""
    publish(write(tmp_path / "v1", V1), tmp_path / "store", "--tag", "v1")
    return tmp_path / "store"


@pytest.fixture
def start():
    """Starts publishers, and ends any that a failing test leaves."""
    started = []

    def one(source, store, *options, env=None):
        command = [BINARY, "publish", source, store, REPO, *options]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(command, env=environment(env), text=True, **pipes))
        return started[-1]

    yield one
    for process in started:
        process.kill()
        process.communicate()


def wait_for_pause(process):
    wait_until(lambda: stat_fields(Path(f"/proc/{process.pid}"))[0] == "T")


def snapshots(store):
    return [contents(path) for path in store.glob(f"{FOLDER}/snapshots/*")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mishap", "is_first"), [(name, False) for name in MISHAPS] + [("kill", True)]
)
def test_a_mishap_at_any_call_leaves_whole_versions(tmp_path, store, injector, mishap, is_first):
    v2, v3, trial = write(tmp_path / "v2", V2), write(tmp_path / "v3", V3), tmp_path / "trial"
    old, outcomes = None if is_first else V1, set()
    for number in injector.numbers():
        if not is_first:
            shutil.copytree(store, trial, symlinks=True)
        with injector.failing(MISHAPS[mishap], number):
            result = tensord(
                "publish", v2, trial, REPO, "--tag=v2", "--workers=1", env=injector.env
            )
        refs = read(trial, "v2"), read(trial)
        assert refs in [(None, old), (V2, old), (V2, V2)], (number, result.stderr)
        assert read(trial, "v1") == old and all(files in (V1, V2) for files in snapshots(trial))
        outcomes.add((refs[0] == V2, refs[1] == V2))
        if result.returncode == 0:
            assert refs == (V2, V2)
        elif mishap != "kill":
            assert result.returncode in (1, 2), (number, result.stderr)
            assert not result.stdout and ("publish it again" in result.stderr) == (refs[0] == V2)
        if mishap == "kill" or "the next publisher of this repo cleans up" in result.stderr:
            publish(v3, trial)
            assert read(trial) == V3 and read(trial, "v2") == refs[0]
        assert_tidy(trial)
        shutil.rmtree(trial)
    assert {(False, False), (True, True)} <= outcomes
    assert (True, False) in outcomes or mishap not in ("kill", "full disk")


def test_an_interrupted_copy_removes_its_files(tmp_path, store, injector):
    with injector.failing(Fault(CHANGE, -signal.SIGINT), DURING_THE_COPY):
        source = write(tmp_path / "v2", V2)
        result = tensord("publish", source, store, REPO, "--workers=1", env=injector.env)
    assert result.returncode == -signal.SIGINT and "copying 2 files" in result.stderr
    assert snapshots(store) == [V1]
    assert_tidy(store)


def test_a_first_version_that_does_not_fit_leaves_no_repo(tmp_path):
    result = subprocess.run(
        [BINARY, "publish", write(tmp_path / "v1", V1), tmp_path / "store", REPO],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
        env=environment(),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "File too large" in result.stderr
    assert os.listdir(tmp_path / "store") == [".locks"]


def test_each_step_is_on_disk_before_the_next_shows_it(tmp_path, store):
    """What a loss of power may undo is whatever has not been synced."""
    calls, log = "openat,fsync,rename,renameat,renameat2,symlink,symlinkat", tmp_path / "log"
    command = [BINARY, "publish", write(tmp_path / "v2", V2), store, REPO, "--tag=v2"]
    env = environment({"ASAN_OPTIONS": "detect_leaks=0"})  # that check fails under strace
    run("strace", "-fy", "-o", log, "-e", f"trace={calls}", *command, "--workers=1", env=env)
    unsynced, steps = set(), []
    for line in log.read_text().splitlines():
        paths = [Path(os.path.normpath(path)) for path in re.findall(r'"(/.*?)"', line)]
        if "O_EXCL" in line:
            unsynced.add(paths[0])
        elif " symlink" in line:
            unsynced.add(paths[0].parent)
        elif " fsync" in line:
            unsynced.discard(Path(re.search(r"<(.*)>", line)[1]))
        elif " rename" in line:
            step = paths[1].parent
            assert unsynced <= ({step} if step.name == "blobs" else set()), line
            unsynced.add(step)
            steps.append(paths[1].name if step.name == "refs" else step.name)
    assert steps == ["blobs", "blobs", "snapshots", "v2", "main"] and not unsynced


@pytest.mark.parametrize("change", ["rewritten", "replaced", "removed", "added", "unchanged blob"])
def test_a_source_that_changes_during_the_copy_is_an_error(
    tmp_path, store, injector, start, change
):
    source = write(tmp_path / "v2", V2)
    path = source / "model.safetensors"
    with injector.failing(PAUSE, 0):
        process = start(source, store, env=injector.env)
        wait_for_pause(process)
    {
        "rewritten": lambda: rewrite(path, weights(9)),
        "replaced": lambda: (write(tmp_path, {"new": weights(9)}) / "new").replace(path),
        "removed": path.unlink,
        "added": (source / "merges.txt").touch,
        "unchanged blob": lambda: rewrite(source / "config.json", b"[]"),
    }[change]()
    process.send_signal(signal.SIGCONT)
    said = process.communicate()[1]
    assert process.returncode == 1 and re.search("nothing was published: .* is changing", said)
    assert snapshots(store) == [V1]
    assert_tidy(store)


def test_a_log_that_appears_in_the_source_is_no_change(tmp_path, store, injector, start):
    with injector.failing(PAUSE, 0):
        process = start(write(tmp_path / "v2", V2), store, env=injector.env)
        wait_for_pause(process)
    (tmp_path / "v2" / "train.log").touch()
    process.send_signal(signal.SIGCONT)
    assert process.wait(60) == 0 and read(store) == V2


@pytest.mark.parametrize("ending", [signal.SIGCONT, signal.SIGKILL], ids=["finishes", "dies"])
def test_a_publisher_waits_for_another(tmp_path, store, injector, start, ending):
    with injector.failing(PAUSE, DURING_THE_COPY):
        first = start(write(tmp_path / "v2", V2), store, "--tag=v2", env=injector.env)
        wait_for_pause(first)
    second, impatient = (start(write(tmp_path / name, V3), store) for name in "ab")
    for process in (second, impatient):
        assert any("waiting for another publisher" in line for line in process.stderr)
    wait_until(lambda: impatient.terminate() or impatient.poll() is not None)
    assert impatient.returncode == -signal.SIGTERM and (store / FOLDER / ".publishing").exists()
    assert tensord("publish", tmp_path / "a", store, "acme/other").returncode == 0
    shutil.rmtree(store / "models--acme--other")

    first.send_signal(ending)
    assert second.wait(60) == 0
    assert (read(store), read(store, "v2")) == (V3, V2 if ending == signal.SIGCONT else None)
    assert_tidy(store)


def test_many_publishers_of_a_new_store_all_succeed(tmp_path, start):
    versions = [PLAIN | {"model.safetensors": weights(i // 2)} for i in range(8)]
    sources = [write(tmp_path / str(i), files) for i, files in enumerate(versions)]
    store = tmp_path / "new" / "store"
    processes = [start(s, store, "--tag=latest", f"--tag=v{s.name}") for s in sources]
    assert [process.wait(60) for process in processes] == [0] * 8
    assert [read(store, f"v{i}") for i in range(8)] == versions
    assert read(store) == read(store, "latest") and len(snapshots(store)) == 4
    assert_tidy(store)
