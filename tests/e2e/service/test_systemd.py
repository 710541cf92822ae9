"""The daemon's side of systemd's protocols, against a stand-in for the manager's sockets."""

import http.client
import os
import signal
import socket
import subprocess

import pytest

from support.daemon import BINARY, environment
from support.files import Raw, write_safetensors

# The manager sets these to the child's own id, and passes the socket as descriptor 3.
AS_SYSTEMD = ["bash", "-c", 'export LISTEN_PID=$$ WATCHDOG_PID=$$; exec "$@" 3<&0 </dev/null', "-"]


@pytest.fixture
def root(tmp_path):
    write_safetensors(tmp_path / "models/m.safetensors", {"w": Raw("U8", (4,), b"abcd")})
    return tmp_path / "models"


def test_notifications_and_watchdog(serve, root, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(tmp_path / "notify"))
        manager.settimeout(30)

        def expect(assignment):
            while assignment not in (lines := manager.recv(4096).decode().split("\n")):
                pass
            return lines

        config = tmp_path / "tensord.ini"
        config.write_text("dirs = models")
        env = {"NOTIFY_SOCKET": manager.getsockname(), "WATCHDOG_USEC": "400000"}
        daemon = serve("--config", config, env=env)
        assert f"STATUS=serving on {daemon.url}" in expect("READY=1")
        daemon.get("/readyz").ok()
        for _ in range(3):
            expect("WATCHDOG=1")

        config.write_text("wrokers = 1")
        daemon.process.send_signal(signal.SIGHUP)
        assert expect("RELOADING=1")[1].startswith("MONOTONIC_USEC=")
        assert "the last reload failed" in expect("READY=1")[1]
        daemon.process.send_signal(signal.SIGTERM)
        expect("STOPPING=1")
        assert daemon.process.wait(30) == 0


def activate(listener, *args):
    return subprocess.Popen(
        [*AS_SYSTEMD, BINARY, "serve", *args],
        stdin=listener,
        stderr=subprocess.PIPE,
        env=environment({"LISTEN_FDS": "1"}),
        text=True,
    )


def test_a_client_that_comes_between_two_daemons_is_served(root):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for _ in range(2):
            client = http.client.HTTPConnection(*listener.getsockname(), timeout=30)
            client.request("GET", "/models/m/tensors/w")
            with activate(listener, root) as daemon:
                try:
                    assert client.getresponse().read() == b"abcd"
                finally:
                    daemon.terminate()
                assert daemon.wait(30) == 0


def test_a_passed_socket_obeys_the_same_rules(root, tmp_path):
    with (
        socket.create_server(("0.0.0.0", 0)) as public,
        socket.create_server(str(tmp_path / "unix"), family=socket.AF_UNIX) as unix,
    ):
        for listener, hint in [(public, "--token-file"), (unix, "TCP")]:
            daemon = activate(listener, root)
            assert hint in daemon.communicate(timeout=30)[1] and daemon.returncode == 2


@pytest.mark.parametrize(
    ("content", "status"), [("a-secret-of-20-chars\n", 401), ("\n", 200), (None, 200)]
)
def test_the_token_credential(serve, root, tmp_path, content, status):
    if content:
        (tmp_path / "tensord.token").write_text(content)
    daemon = serve(root, env={"CREDENTIALS_DIRECTORY": str(tmp_path)})
    assert daemon.get("/models").status == status
    daemon.get("/models", {"Authorization": "Bearer a-secret-of-20-chars"}).ok()


def test_the_journal_gets_priorities(tmp_path):
    with open(tmp_path / "journal", "w+") as journal:
        info = os.fstat(journal.fileno())
        for inode in [info.st_ino, info.st_ino + 1]:
            env = environment({"JOURNAL_STREAM": f"{info.st_dev}:{inode}"})
            subprocess.run([BINARY, "serve"], stderr=journal, env=env, check=False)
    first, second = (tmp_path / "journal").read_text().splitlines()
    assert first.startswith("<3>nothing to serve") and second.startswith("tensord: nothing")
