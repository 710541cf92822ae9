"""Installed from the .deb, or from a clone, tensord does its job away from the checkout."""

import os
import re
import shlex
import shutil

import numpy as np
import pytest
import safetensors.numpy

from support.daemon import BINARY, BUILD, ROOT
from support.programs import lacking, need_program, run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.external,
    pytest.mark.skipif(
        b"__asan_init" in BINARY.read_bytes(), reason="packages are made from the plain build"
    ),
]


@pytest.fixture
def serves_as_its_unit_says(serve, tmp_path, monkeypatch):
    """Names a directory in the installed settings, and runs the installed unit's command."""

    def check(unit, root=""):
        command = re.search(r"(?m)^ExecStart=(.*)", unit.read_text())[1]
        program, verb, flag, settings = shlex.split(command)
        assert verb == "serve"
        weight = np.random.default_rng(6).standard_normal((64, 48), "f4")
        (tmp_path / "models").mkdir()
        safetensors.numpy.save_file({"w": weight}, tmp_path / "models/m.safetensors")
        with open(f"{root}{settings}", "a") as file:
            file.write(f"dirs = {tmp_path}/models\n")
        monkeypatch.chdir("/")
        daemon = serve(flag, f"{root}{settings}", binary=f"{root}{program}")
        answer = daemon.tensor("m", "w", slice="8:40,::3", dtype="f16")
        assert answer.ok() == weight[8:40, ::3].astype("f2").tobytes()
        assert b"tensord" in daemon.get("/").ok()  # the page is built in

    return check


@pytest.fixture(scope="module")
def deb(tmp_path_factory):
    need_program("dpkg-shlibdeps")
    need_program("file")
    directory = tmp_path_factory.mktemp("deb")
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", directory)
    (package,) = directory.glob("tensord_*.deb")
    return package


@pytest.fixture
def root(deb, tmp_path):
    """A scratch system with the package installed."""
    need_program("systemd-sysusers")
    (tmp_path / "root/var/lib/dpkg").mkdir(parents=True)
    dpkg(tmp_path / "root", "--install", deb)
    return tmp_path / "root"


def dpkg(root, *args):
    forced = "--force-depends,not-root,bad-path,script-chrootless"
    run("dpkg", f"--root={root}", f"--log={root}/dpkg.log", forced, *args)


def test_the_deb_serves(root, serves_as_its_unit_says):
    serves_as_its_unit_says(root / "usr/lib/systemd/system/tensord.service", root)


def test_the_deb_sets_up_the_service(root):
    assert re.search(r"(?m)^tensord:x:\d+:.*nologin$", (root / "etc/passwd").read_text())
    run("systemctl", f"--root={root}", "enable", "tensord.service", "tensord.socket")
    assert len(list(root.glob("etc/systemd/system/*.wants/tensord.*"))) == 2
    for file in ["man/man1/tensord.1", "bash-completion/completions/tensord"]:
        assert (root / "usr/share" / file).stat().st_size
    docs = root / "usr/share/doc/tensord"
    assert (docs / "deploy/haproxy.cfg").exists()
    run("cc", "-fsyntax-only", "-I", root / "usr/include", docs / "docs/example-plugin/whisper.c")


def test_settings_outlive_an_upgrade_and_a_removal_but_not_a_purge(root, deb):
    settings = root / "etc/tensord/tensord.ini"
    settings.write_text("dirs = /srv/models\n")
    run("systemctl", f"--root={root}", "enable", "tensord.service", "tensord.socket")
    dpkg(root, "--install", deb)
    dpkg(root, "--remove", "tensord")
    assert settings.read_text() == "dirs = /srv/models\n"
    dpkg(root, "--purge", "tensord")
    assert list(root.rglob("tensord*")) == []


def test_the_deb_depends_on_each_library_that_it_links(root, deb):
    depends = run("dpkg-deb", "--field", deb, "Depends").stdout
    named = {item.split()[0] for item in depends.split(",")}
    dynamic = run("readelf", "--dynamic", root / "usr/bin/tensord").stdout
    libraries = re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic)
    assert libraries and "PATH)" not in dynamic
    found = run("dpkg-query", "--search", *(f"*/{library}" for library in libraries)).stdout
    for library in libraries:
        assert named & set(re.findall(rf"(?m)^([^:]+).*/{re.escape(library)}$", found)), library


def test_installing_again_keeps_the_settings(tmp_path):
    staged = os.environ | {"DESTDIR": str(tmp_path)}
    run("cmake", "--install", BUILD, "--prefix", "/usr/local", env=staged)
    settings = tmp_path / "etc/tensord/tensord.ini"
    assert settings.read_text() == (ROOT / "config/tensord.ini").read_text()
    settings.write_text("workers = 3\n")
    run("cmake", "--install", BUILD, "--prefix", "/usr/local", env=staged)
    assert settings.read_text() == "workers = 3\n"
    unit = (tmp_path / "usr/local/lib/systemd/system/tensord.service").read_text()
    assert "=/usr/local/bin/tensord serve --config /etc/tensord/tensord.ini\n" in unit


def test_a_clone_builds_installs_and_serves(tmp_path, serves_as_its_unit_says):
    if not (ROOT / ".git").exists():
        lacking("git", "this is not a git checkout")
    clone, prefix = tmp_path / "clone", tmp_path / "prefix"
    run("git", "clone", "--quiet", "--depth=1", ROOT.as_uri(), clone)
    # The README's commands, without the slow parts: CUDA and optimising.
    run(clone / "run", "build", "-DTENSORD_CUDA=OFF", "-DCMAKE_BUILD_TYPE=None", cwd=clone)
    run("cmake", "--install", "build", "--prefix", prefix, cwd=clone)
    shutil.rmtree(clone)
    serves_as_its_unit_says(prefix / "lib/systemd/system/tensord.service")
