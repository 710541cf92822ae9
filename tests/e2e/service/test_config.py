"""The config file, check-config, and reloading."""

import os
import shutil
import signal

import pytest

from support.daemon import tensord
from support.files import Raw, write_safetensors

TENSORS = {"w": Raw("U8", (4,), b"abcd")}


@pytest.fixture
def config(tmp_path):
    for name in ["a", "b", "odd ; #name", "x=y"]:
        write_safetensors(tmp_path / name / "m.safetensors", TENSORS)
    return tmp_path / "tensord.ini"


def tokens_of(*names):
    return "".join(f"{name}-0123456789abcdef\n" for name in names)


def bearer(name):
    return {"Authorization": f"Bearer {tokens_of(name).strip()}"}


@pytest.mark.parametrize(
    "text",
    [
        "dirs = a\ndirs = two=b\nworkers = 3\nstats-cache = 2M\n",
        "\ufeffdirs=a\r\ndirs=two=b\r\nworkers=3\r\nstats-cache=2M",
        "dirs = a\rdirs = two=b\rworkers = 3\rstats-cache = 2M\r",
        "  [ Tensord ]  \n\tdirs\t=\ta \n    dirs = two = b\n  WORKERS: 3\n stats_cache = 2M\n",
        "dirs = \"a\"\ndirs = 'two=b' # why\nworkers = “3”\nstats-cache = 2M ; why\n",
        "# c\n; c\n\ndirs\xa0=\xa0a\xa0\ndirs = two=b\nworkers = 3\nstats-cache = 2M\n",
        f"#{'x' * 9000}\ndirs = a\ndirs = two=b{' ' * 500}#\nworkers = 3\nstats-cache = 2M\n",
    ],
)
def test_files_as_people_save_them_read_the_same(config, text):
    config.write_bytes(text.encode())
    result = tensord("check-config", "--config", config)
    assert result.stdout.splitlines() == [
        f"dirs = {config.parent}/a",
        f"dirs = two={config.parent}/b",
        "workers = 3",
        "stats-cache = 2M",
        f"# ok: {config}",
    ], result.stderr
    assert result.returncode == 0


def test_odd_and_long_paths(serve, config):
    deep = config.parent.joinpath(*["d" * 100] * 5)
    write_safetensors(deep / "m.safetensors", TENSORS)
    config.write_text(f'dirs = "odd ; #name"\ndirs = x=y\ndirs = deep={deep}\ndirs = home=~/a\n')
    daemon = serve("--config", config, env={"HOME": str(config.parent)})
    assert [id.removesuffix("m.safetensors") for id in daemon.models()] == [
        "deep/",
        "home/",
        "",
        "x=y/",
    ]


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("wrokers = 2", "did you mean 'workers'?"),
        ("json = true", "there is no key 'json'"),
        ("config = other.ini", "there is no key 'config'"),
        ("workers = many", "0 to 1024"),
        ("workers =", "0 to 1024"),
        ("token-file =", "give FILE"),
        ("etag = portable", "also set on line 2"),
        ("allow-anonymous", "KEY = VALUE"),
        ("[tensord", "KEY = VALUE"),
        ('dirs = "a', "no closing quote"),
        ('dirs = "a", "b"', "repeat the key"),
        ("dirs = nothing", "No such file"),
        ("allow-links-to = nothing", "No such file"),
        ("plugin-dir = nothing", "No such file"),
        ("token-file = nothing", "No such file"),
        ("tls-cert = a", "both"),
        ("listen = 8470", "HOST:PORT"),
        ("listen = 0.0.0.0:0", "--token-file"),
        ("cors-origin = https://example.org/", "without a path"),
        ("access-log = a/log", "served directory"),
        ("access-log = b", "Is a directory"),
        ("access-log = nothing/log", "No such file"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(config, line, hint):
    config.write_text(f"dirs = a\r\netag = local\r\n\r\n{line}\r\nwatch = no\r\n")
    for command in ["check-config", "serve"]:
        result = tensord(command, "--config", config)
        assert result.returncode == 2
        assert f"{config}:4: " in result.stderr and hint in result.stderr


@pytest.mark.parametrize(
    ("content", "hint"),
    [
        ("workers = 2".encode("utf-16"), "save it as UTF-8"),
        (b"[llama]\ncompute-dtype = bf16", ":2: this lies under [llama]"),
        (b"what\nwrokers = 2", ":1: this is not KEY = VALUE"),
        (None, "No such file"),
    ],
)
def test_a_file_that_cannot_be_used(config, content, hint):
    if content:
        config.write_bytes(content)
    result = tensord("check-config", "--config", config)
    assert result.returncode == 2 and hint in result.stderr


def test_flag_then_variable_then_file(serve, config):
    config.write_text("dirs = a\ndirs = b\nworkers = 3\n")
    env = {"TENSORD_CONFIG": str(config)}
    more = env | {"TENSORD_WORKERS": "4", "TENSORD_DIRS": f"v={config.parent}/a"}
    for daemon, workers, ids in [
        (serve(env=env), 3, ["b/m.safetensors", "m.safetensors"]),
        (serve(env=more), 4, ["v/m.safetensors"]),
        (serve("--workers", 5, f"f={config.parent}/a", env=more), 5, ["f/m.safetensors"]),
    ]:
        assert daemon.get("/info").json()["devices"][0]["workers"] == workers
        assert list(daemon.models()) == ids


def test_a_reload_changes_directories_and_tokens(serve, config):
    tokens = config.parent / "tokens"
    config.write_text("dirs = a\n")
    daemon = serve("--config", config)
    assert list(daemon.models()) == ["m.safetensors"]

    tokens.write_text(tokens_of("one", "two"))
    config.write_text("dirs = new=b\ntoken-file = tokens\nworkers = 7\n")
    daemon.reload()
    assert "workers has changed, which takes a restart" in daemon.log
    daemon.get("/models").error(401, "unauthorized")
    assert daemon.tensor("new/m", "w", bearer("one")).ok() == b"abcd"
    daemon.tensor("m", "w", bearer("two")).error(404, "model_not_found")

    tokens.write_text(tokens_of("two", "three"))
    daemon.reload()
    statuses = [daemon.get("/models", bearer(t)).status for t in ["one", "two", "three"]]
    assert statuses == [401, 200, 200]


@pytest.mark.parametrize(
    "text",
    [
        "dirs = b\ntoken-file = tokens\nwrokers = 2",
        "dirs = b\ntoken-file = tokens\ndirs = nothing",
        "dirs = b\ntoken-file = /dev/null",
        "dirs = b",
        "dirs = b\ntls-cert = a\ntls-key = a",
        "",
    ],
)
def test_a_bad_file_leaves_the_old_settings_in_force(serve, config, text):
    (config.parent / "tokens").write_text(tokens_of("one"))
    config.write_text("dirs = old=a\ntoken-file = tokens\n")
    daemon = serve("--config", config)
    config.write_text(text)
    daemon.reload()
    assert "not reloaded" in daemon.log
    assert daemon.tensor("old/m", "w", bearer("one")).ok() == b"abcd"
    daemon.get("/models").error(401, "unauthorized")


def test_a_reload_keeps_what_it_cannot_change_and_says_so(serve, config):
    logs = config.parent / "logs"
    logs.mkdir()
    config.write_text("dirs = a\nworkers = 1\naccess-log = logs/log\n")
    daemon = serve("--config", config)
    config.write_text("dirs = a\nworkers = 2\n")
    moved = logs.rename(config.parent / "moved")
    daemon.reload()
    assert "workers has changed" in daemon.log and "stays in its old file" in daemon.log
    assert daemon.get("/info").json()["devices"][0]["workers"] == 1
    daemon.stop()
    assert "GET /info" in (moved / "log").read_text()


def test_a_reload_lets_everyone_in_only_when_told_to(serve, config):
    (config.parent / "tokens").write_text(tokens_of("one"))
    config.write_text("dirs = a\ntoken-file = tokens\n")
    daemon = serve("--config", config)
    daemon.get("/models").error(401, "unauthorized")
    config.write_text("dirs = a\nallow-anonymous = yes\n")
    daemon.reload()
    daemon.get("/models").ok()


def test_a_new_token_never_opens_a_directory_that_is_being_dropped(serve, config):
    many = {str(i): TENSORS["w"] for i in range(100_000)}
    write_safetensors(config.parent / "b/slow.safetensors", many)
    (config.parent / "tokens").write_text(tokens_of("old"))
    config.write_text("dirs = private=a\ntoken-file = tokens\n")
    daemon = serve("--config", config)
    daemon.get("/models", bearer("old")).ok()
    (config.parent / "tokens").write_text(tokens_of("new"))
    config.write_text("dirs = public=b\ntoken-file = tokens\n")
    daemon.process.send_signal(signal.SIGHUP)
    while (answer := daemon.get("/models", bearer("new"))).status == 401:
        pass
    assert b"private" not in answer.ok()


@pytest.mark.parametrize("etag", ["local", "portable"])
def test_a_transfer_and_its_model_outlive_a_move_of_their_directory(serve, config, etag):
    data = os.urandom(24 << 20)
    write_safetensors(config.parent / "a/m.safetensors", {"w": Raw("U8", (len(data),), data)})
    shutil.copytree(config.parent / "a", config.parent / "copy")
    config.write_text("dirs = a\n")
    daemon = serve("--config", config, "--etag", etag)
    download = daemon.begin("/models/m/export")
    config.write_text("dirs = copy\n")
    daemon.reload()
    assert download.read().endswith(data)
    shutil.rmtree(config.parent / "a")
    assert daemon.tensor("m", "w").ok() == data
