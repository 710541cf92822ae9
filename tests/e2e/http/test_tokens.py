"""The token file's names, where they show, and the other ways in which a request may come."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub.utils import paginate

from support.daemon import tensord, wait_until
from support.hub import PLAIN, client, client_environment, write
from support.tokens import bearer, token, write_tokens

SECRET = token("ci")
REPOS = ["acme/Llama", "acme/llama-2", "acmeish/other", "gpt2"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    files = {f"{repo}/{name}": data for repo in REPOS for name, data in PLAIN.items()}
    return write(tmp_path_factory.mktemp("models"), files)


@pytest.mark.parametrize(
    ("line", "cure"),
    [
        (f"name=ci {SECRET}", "A token comes first"),
        (f"{SECRET} {SECRET}", "only name=NAME and models="),
        (f"{SECRET} {SECRET}=", "only name=NAME and models="),
        (f"{SECRET} model=a/*", "only name=NAME and models="),
        (f"{SECRET} models", "only name=NAME and models="),
        (f"{SECRET} # for CI", "a line of its own"),
        (f"{SECRET} models=", "empty or quoted glob"),
        (f"{SECRET} models=a/*, b/*", "empty or quoted glob"),
        (f'{SECRET} models="a/*"', "empty or quoted glob"),
        (f"{SECRET} models=a/*\r{SECRET}", "LF or CRLF"),
        (f"{SECRET}\r{SECRET}", "LF or CRLF"),
        (f"# for CI\r{SECRET}", "LF or CRLF"),
        (f"{SECRET} models=a/* models=b/*", "models= is given twice"),
        (f"{SECRET} name=", "name=ci-eval"),
        (f"{SECRET} name=a/b", "name=ci-eval"),
        (f"{SECRET} name={SECRET}", "name=ci-eval"),
        (f"{SECRET[:20]} name={SECRET[:20]}", "names are logged"),
        (f"{token('first')} models=a/*", "line 2 has this token"),
    ],
)
def test_a_bad_line_is_refused_by_its_number_and_not_shown(root, tmp_path, line, cure):
    (tmp_path / "tokens").write_text(f"# the team\n{token('first')}\n{line}\n")
    result = tensord("serve", root, "--token-file", tmp_path / "tokens")
    assert result.returncode == 2 and "tokens:3: " in result.stderr and cure in result.stderr
    assert SECRET[:20] not in result.stderr and token("first")[:20] not in result.stderr


def test_a_file_as_an_editor_may_save_it(serve, root, tmp_path):
    lines = [f"{SECRET}\tmodels=gpt2/*,*/other/*   name=ci ", "", token("x"), token("x")]
    lines += ["\ufeff# a second file, appended to the first"]
    (tmp_path / "tokens").write_bytes(("\ufeff" + "\r\n".join(lines)).encode())
    daemon = serve(root, "--token-file", tmp_path / "tokens")
    assert [daemon.get("/models", bearer(n)).json()["total"] for n in ("ci", "x")] == [2, 4]
    assert client(daemon, SECRET).whoami()["name"] == "ci"
    assert client(daemon, token("x")).whoami()["name"] == "unnamed"
    daemon.get("/metrics", bearer("x")).ok()


@pytest.mark.parametrize("style", ["plain", "json"])
def test_the_access_log_has_the_name(serve, root, tmp_path, style):
    log, tokens = tmp_path / "log", write_tokens(tmp_path / "tokens", {"ci": "gpt2/*"})
    options = ["--access-log-format", "json"] if style == "json" else []
    daemon = serve(root, "--token-file", tokens, "--access-log", log, *options)
    for path, name in [("/models", "ci"), ("/metrics", "ci"), ("/models", "stranger")]:
        daemon.get(path, bearer(name))
    wait_until(lambda: log.read_text().count("\n") == 3)
    lines = log.read_text().splitlines()
    names = [json.loads(line)["token"] or "-" if options else line.split()[2] for line in lines]
    assert names == ["ci", "ci", "-"] and SECRET not in log.read_text()


@pytest.mark.external
def test_the_hubs_command_logs_in_and_lists(serve, root, tmp_path):
    daemon = serve(root, "--token-file", write_tokens(tmp_path / "tokens", {"ci": "acme/*"}))

    def hf(*args):
        command = [Path(sys.executable).with_name("hf"), *args]
        env = client_environment(daemon, tmp_path / "home")
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)

    assert "Invalid user token" in hf("auth", "login", "--token", token("stranger")).stderr
    assert hf("auth", "login", "--token", SECRET).returncode == 0
    assert json.loads(hf("auth", "whoami", "--format", "json").stdout)["user"] == "ci"
    assert [m["id"] for m in json.loads(hf("models", "ls", "--format", "json").stdout)] == REPOS[:2]


def test_listing_repos(serve, root):
    daemon = serve(root)

    def listed(**options):
        return [model.id for model in client(daemon).list_models(**options)]

    assert listed() == listed(sort="downloads", expand=["likes", "tags"]) == REPOS
    assert listed(search="LLAMA") == listed(author="acme") == listed(limit=2) == REPOS[:2]
    assert listed(author="acme", search="-") == ["acme/llama-2"]
    pages = paginate(daemon.url + "/hf/api/models", {"limit": 1, "search": "acme"}, {})
    assert [model["id"] for model in pages] == REPOS[:3]
    proxied = {"X-Forwarded-Proto": "https", "X-Forwarded-Prefix": "/up/"}
    assert daemon.get("/hf/api/models", proxied, limit=3).headers["Link"] == (
        f'<https://127.0.0.1:{daemon.port}/up/hf/api/models?cursor=gpt2&limit=3>; rel="next"'
    )
    assert "search=" in daemon.get("/hf/api/models", filter="x").error(400, "unknown_parameter")
    daemon.get("/hf/api/models", limit=0).error(400, "invalid_parameter")


def test_a_form_may_carry_the_token(serve, root, tmp_path):
    (tmp_path / "tokens").write_text("a+secret/of+20+chars== models=gpt2/*\n")
    daemon = serve(root, "--token-file", tmp_path / "tokens")
    form = b"access_token=a%2Bsecret%2Fof%2B20%2Bchars%3D%3D"
    saved = daemon.request("POST", "/models/gpt2/download/m.safetensors", {}, form).ok()
    header = {"Authorization": "Bearer a+secret/of+20+chars=="}
    assert saved == daemon.get("/models/gpt2/export", header).ok()
    assert daemon.request("POST", "/models/acme/Llama/download/m", {}, form).status == 404
    for method, body in [("POST", form[:-3]), ("POST", form[:-1]), ("POST", b""), ("GET", form)]:
        assert daemon.request(method, "/models/gpt2/download/m", {}, body).status == 401


def test_a_target_may_be_in_absolute_form(serve, root):
    daemon = serve(root)
    for path in ["/models?limit=1", "/hf/gpt2/resolve/main/config.json", "/"]:
        assert daemon.get(daemon.url + path).ok() == daemon.get(path).ok()
    assert daemon.get(daemon.url.upper()).ok() == daemon.get("/").ok()
    daemon.get("http://example.com/models", {"Host": "localhost"}).error(403, "forbidden_host")
    daemon.get(daemon.url + "/models", {"Host": "example.com"}).error(403, "forbidden_host")


def test_overload_is_429_only_under_hf(serve, root):
    daemon = serve(root, "--max-connections", 1)
    with socket.create_connection((daemon.host, daemon.port)) as holder:
        holder.sendall(b"GET /healthz HTTP/1.1\r\n")
        for path, status in [
            ("/hf/gpt2/resolve/main/model.safetensors", 429),
            ("/models/gpt2/tensors/w", 503),
        ]:
            refusal = daemon.get(path)
            assert "--max-connections" in refusal.error(status, "overloaded")
            assert refusal.headers["Retry-After"] == "1"
