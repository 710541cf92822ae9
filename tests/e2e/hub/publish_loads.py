"""Publishes v2 a system call at a time, and after each visible step asks transformers which model
the daemon gives for v1 and for main. test_hub_publishing.py runs this."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import repo_exists
from transformers import AutoModelForCausalLM

from faults.injector import CHANGE, Fault, Injector
from support import tiny_models
from support.daemon import BINARY, environment, wait_until
from support.store import FOLDER, REPO, publish

store, result = map(Path, sys.argv[1:])
repo, scratch = store / FOLDER, result.parent


def logits(model):
    with torch.no_grad():
        return model(tiny_models.TOKENS).logits


def version_at(revision):
    """With an empty cache, so that the client has nothing to fall back on."""
    cache = tempfile.mkdtemp(dir=scratch)
    got = logits(AutoModelForCausalLM.from_pretrained(REPO, revision=revision, cache_dir=cache))
    return next((name for name, want in wanted.items() if torch.equal(got, want)), "neither")


def step():
    if (repo / "refs/main").read_text() != first:
        return "main"
    if (repo / "refs/v2").exists():
        return "tag"
    if len(list(repo.glob("snapshots/*"))) > 1:
        return "snapshot"
    return "blobs" if len(list(repo.glob("blobs/*"))) > blob_count else "copying"


model, wanted = tiny_models.make(dtype=torch.float32), {}
for name in ("v1", "v2"):
    for parameter in model.parameters():
        parameter.data.normal_(std=0.05)
    model.save_pretrained(scratch / name, max_shard_size="1MB")
    wanted[name] = logits(AutoModelForCausalLM.from_pretrained(scratch / name))
assert not torch.equal(*wanted.values())
first = publish(scratch / "v1", store, "--tag", "v1")
blob_count = len(list(repo.glob("blobs/*")))
wait_until(lambda: repo_exists(REPO))

injector, stages, seen = Injector(scratch / "plan"), [], set()
with injector.failing(Fault(CHANGE, -signal.SIGSTOP, lasts=True), 0):
    command = [BINARY, "publish", scratch / "v2", store, REPO, "--tag=v2", "--workers=1"]
    process = subprocess.Popen(command, env=environment(injector.env))
    try:
        while os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED).si_code == os.CLD_STOPPED:
            state = step(), len(list(repo.glob("blobs/*"))), len(list(repo.glob(".*/blobs/*")))
            if state not in seen:
                seen.add(state)
                stages.append({"step": step(), "v1": version_at("v1"), "main": version_at("main")})
            os.kill(process.pid, signal.SIGCONT)
    finally:
        process.kill()
result.write_text(json.dumps(stages))
