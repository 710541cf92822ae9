"""The man page, completion, default file and settings page that follow from the settings table."""

import os
import pty
import re
import select
import subprocess

import pytest

from support.daemon import BUILD, ROOT, tensord
from support.programs import run

MADE = BUILD / "config/reference"


def flags_in_help(*command):
    return set(re.findall(r"(?m)^  (--[a-z-]+)", tensord(*command, "--help").stdout))


@pytest.fixture(scope="module")
def commands():
    names = re.findall(r"(?m)^tensord ([a-z-]+) [^\n]*\n  \S", tensord("--help").stdout)
    assert {"serve", "check-config"} <= set(names)
    return names


@pytest.mark.parametrize("file", ["config/tensord.ini", "docs/settings.md"])
def test_committed_references_are_fresh(file):
    fresh = (MADE / (ROOT / file).name).read_text()
    assert (ROOT / file).read_text() == fresh, f"run: cmake --build {BUILD} --target reference"


def test_the_settings_page_lists_every_flag():
    page = (ROOT / "docs/settings.md").read_text()
    assert set(re.findall(r"(?m)^\| `(--[a-z-]+)", page)) == flags_in_help()


def test_the_default_file_is_valid_with_its_defaults_uncommented(tmp_path):
    text, count = re.subn(r"(?m)^#(\S+ = \S)", r"\1", (ROOT / "config/tensord.ini").read_text())
    assert count > 10
    (tmp_path / "tensord.ini").write_text(text.replace("#dirs =", f"dirs = {tmp_path}"))
    done = tensord("check-config", "--config", tmp_path / "tensord.ini")
    assert done.returncode == 0, done.stderr


def test_the_man_page_renders_cleanly_and_lists_everything(commands):
    env = os.environ | {"MANWIDTH": "80", "LC_ALL": "C.UTF-8"}
    page = run("man", "--warnings=w", "--local-file", MADE / "tensord.1", env=env)
    assert page.stderr == ""
    assert set(re.findall(r"(?m)^ {7}(--[a-z-]+)", page.stdout)) == flags_in_help()
    assert all(f"\n       {command} " in page.stdout for command in commands)
    assert "TENSORD_RESCAN_INTERVAL" in page.stdout


def offers(*words):
    script = """source "$0"; COMP_WORDS=(tensord "$@"); COMP_CWORD=$#
                _tensord tensord "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}" """
    return set(run("bash", "-c", script, MADE / "tensord.bash", *words).stdout.split())


def test_completion_offers_what_help_lists(commands):
    assert offers("") == {*commands, "--help", "--version"}
    for command in commands:
        assert offers(command, "--") == flags_in_help(command.replace("check-config", "serve"))
    assert offers("serve", "--device", "") == {"auto", "cpu", "cuda"}


@pytest.mark.parametrize(
    ("typed", "completed"),
    [
        ("ins", "inspect"),
        ("serve --resc", "serve|--rescan-interval"),
        ("serve --etag p", "serve|--etag|portable"),
        ("serve --etag=p", "serve|--etag=portable"),
        ("serve --workers my", "serve|--workers|my"),
        ("serve --plugin-dir my", "serve|--plugin-dir|my models/"),
        ("serve --token-file my_", "serve|--token-file|my_token"),
        ("serve --demo name=my\\ ", "serve|--demo|name=my models/"),
        ("convert --force my_", "convert|--force|my_token"),
    ],
)
def test_tab_in_an_interactive_bash(tmp_path, typed, completed):
    (tmp_path / "my models").mkdir()
    (tmp_path / "my_token").touch()
    (tmp_path / "rc").write_text(
        f"source '{MADE}/tensord.bash'; PS1=ready; tensord() {{ IFS='|'; echo \"$*\" >got; exit; }}"
    )
    keyboard, terminal = pty.openpty()
    with subprocess.Popen(
        ["bash", "--noprofile", "--rcfile", "rc", "-i"],
        cwd=tmp_path,
        env={"PATH": os.environ["PATH"], "HOME": str(tmp_path), "TERM": "dumb"},
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
        start_new_session=True,
    ) as bash:
        try:
            screen = b""
            while b"ready" not in screen:
                assert select.select([keyboard], [], [], 60)[0], screen
                screen += os.read(keyboard, 4096)
            os.write(keyboard, f"tensord {typed}\t\n".encode())
            bash.wait(60)
        finally:
            bash.kill()
            os.close(keyboard)
            os.close(terminal)
    assert (tmp_path / "got").read_text() == completed + "\n"
