"""The daemon's answers, against the OpenAPI document that it serves.

TD_API_CASES and TD_API_SEED make for a longer or another run.
"""

import json
import os
import random
from collections import Counter
from urllib.parse import quote

import hypothesis
import openapi_spec_validator
import pytest
import requests
import schemathesis
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from support.assortment import write_assortment
from support.daemon import ROOT, Daemon

CASES, SEED = int(os.environ.get("TD_API_CASES", 6)), int(os.environ.get("TD_API_SEED", 1))
STEERED_COPIES = 8
DOCUMENT = json.loads((ROOT / "server/openapi.json").read_text())
OPERATIONS = [
    f"{method.upper()} {path}"
    for path, item in DOCUMENT["paths"].items()
    for method in item.keys() - {"parameters"}
]
# Each is a set of parameters that go together, and that most tensors or models accept.
LIKELY = [
    *({"slice": text} for text in ("0:1", "...", "-1", "::2", "...,:32")),
    *({"dtype": name} for name in ("f32", "f16", "bf16", "f64", "compute")),
    *({"format": name} for name in ("npy", "json", "json", "safetensors", "bpk")),
    *({"range": text} for text in ("0-1", "1-", "-2")),
    *({"match": text} for text in ("*", "*w*")),
    *({"key": text} for text in ("author", "nested", "scores", "seed")),
    *({"Range": text} for text in ("bytes=0-1", "bytes=0-0,-1", "bytes=99999999-")),
    {"rows": "1,0,-1"},
    {"shard": "1/2", "axis": -1},
    {"shard": "1/2", "plan": "llama"},
    {"shard": "0/2", "split": ["w:0", "*:none"]},
    {"limit": 2},
    {"plane": "codes"},
    *({flag: "true"} for flag in ("blobs", "recursive", "expand")),
    {"kind": "l*"},
    {"If-None-Match": "*"},
]
PAGE = ROOT / "server/web"
PAGE_FILES = sorted(str(path.relative_to(PAGE)) for path in PAGE.rglob("*.*"))
# Most are sound, and convert.
REPOS = ["org/llama", "org/llama", "gptq", "fp8", "torch", "unsettled", "broken"]
REVISIONS = ["main", "main", "f32", "f16", "bf16"]


def closed(node, is_value=False):
    """The document leaves room for new fields. Today's daemon must send only those it lists."""
    if isinstance(node, list):
        return [closed(item) for item in node]
    if not isinstance(node, dict):
        return node
    result = {key: closed(value, key in ("schema", "items")) for key, value in node.items()}
    if node.get("type") == "object" and "properties" in node:
        result["properties"] = {k: closed(v, True) for k, v in node["properties"].items()}
    return result | ({"unevaluatedProperties": False} if is_value else {})


def listed_codes_and_headers(ctx, response, case):
    """What schemathesis does not look at: an error's code, and headers of tensord's own."""
    described = case.operation.responses.find_by_status_code(response.status_code)
    is_s3 = case.operation.path.startswith("/repos")  # whose errors are XML
    if described and response.status_code >= 400 and response.content and not is_s3:
        assert response.json()["error"]["code"] in described.definition["x-error-codes"]
    if described and response.status_code < 300:
        own = {name for name in response.headers if name.startswith("x-")}
        listed = {name.lower() for name in described.definition.get("headers", {})}
        assert own <= listed | {"x-content-type-options"}


def not_a_failure(ctx, response, case):
    """In S3 an unknown parameter names an operation, and gets 501."""
    return None if response.status_code == 501 else not_a_server_error(ctx, response, case)


CHECKS = [
    not_a_failure,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
    listed_codes_and_headers,
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return write_assortment(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def daemon(models):
    plugins = ROOT / "docs/example-plugin"
    with Daemon(models, "--plugin-dir", plugins, "--idle-timeout", 86400) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def api(daemon):
    served = daemon.get("/openapi.json").json()
    return schemathesis.openapi.from_dict(closed(served))


@pytest.fixture(scope="module")
def send(daemon):
    """Sends a case, and checks its answer."""
    with requests.Session() as session:
        session.trust_env = False  # no proxy
        yield lambda case, to=daemon: case.call_and_validate(to.url, session, checks=CHECKS)


@pytest.fixture(scope="module")
def holdings(daemon):
    """For each model, the real values of the parameters that name something."""
    found = []
    for model in daemon.models().values():
        infos = daemon.tensors(model["id"]).values() if model["status"] == "ok" else []
        logical = [info.get("quantization", {}).get("name") for info in infos]
        found.append(
            {
                "id": [model["id"], *model["aliases"][:1]],
                "name": [info["name"] for info in infos] + [name for name in logical if name],
                "path": [file["path"] for file in daemon.model(model["id"])["files"]],
            }
        )
    return found


def find(api, label):
    method, path = label.split()
    return api[path][method]


def generate(operation):
    """Requests that the document allows, and requests that it does not."""
    cases = []
    for mode in schemathesis.GenerationMode:

        @hypothesis.seed(SEED)
        @hypothesis.settings(
            max_examples=CASES,
            database=None,
            deadline=None,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(operation.as_strategy(mode))
        def collect(case):
            cases.append(case)

        if mode.is_positive or operation.query or operation.body:
            collect()
    return cases


def some(values, rng):
    """Few enough that one bad value seldom hides what the others would do."""
    return {name: value for name, value in values.items() if rng.random() < 0.3 / len(values)}


def likely(names, rng, how_many):
    fitting = [values for values in LIKELY if values.keys() <= set(names)]
    chosen = rng.sample(fitting, min(rng.choice(how_many), len(fitting)))
    return {name: value for values in chosen for name, value in values.items()}


def steered_batch(body, names, rng):
    entries = body.get("tensors") if isinstance(body, dict) else None
    entries = [e for e in entries if isinstance(e, dict)] if isinstance(entries, list) else []
    fields = DOCUMENT["components"]["schemas"]["BatchEntry"]["properties"]
    return {
        "tensors": [
            {"as": str(place)} | likely(fields, rng, (0, 1)) | some(entry, rng) | {"name": name}
            for place, entry in enumerate([{}, *entries][: rng.randint(1, 2)])
            for name in rng.sample(names, min(1, len(names)))
        ]
    }


def steered(case, holdings, rng):
    """A random name never finds a model. This gives real ones, and keeps a part of the rest."""
    operation = case.operation
    real, other = rng.choice(holdings), rng.choice(rng.choice(holdings)["id"])
    if operation.path.startswith("/web/"):
        real = {"path": PAGE_FILES}
    elif operation.path.startswith("/repos/"):
        real = {"object": [f"{repo}@{rev}/config.json" for repo in REPOS for rev in REVISIONS]}
    elif "/download/" in operation.path:
        real = {"id": real["id"], "name": ["saved.safetensors"]}
    elif operation.path.endswith("/pretrained"):  # most models have no config
        real = {"id": [*REPOS, *real["id"]]}
    elif "/tree/{rev}/" in operation.path:
        real = {"repo": ["org/llama"], "rev": REVISIONS, "path": ["pooling"]}
    elif operation.path.startswith("/hf/"):
        real = {"repo": REPOS, "rev": REVISIONS, "path": ["config.json", "model.safetensors"]}
    takes = [parameter.name for parameter in operation.query]
    query = likely(takes, rng, (0, 0, 1, 2)) | some(case.query, rng)
    if "against" in takes:
        query["against"] = other
    if "base" in takes:
        query |= rng.choice([{"base": other}, {"base": "org/llama"}, {"family": "llm"}])
    copy = operation.Case(
        path_parameters={
            p.name: quote(rng.choice(real[p.name] or ["none"]), safe="")
            for p in operation.path_parameters
        },
        query=query,
        headers=likely([p.name for p in operation.headers], rng, (0, 0, 0, 0, 1))
        | some(case.headers, rng),
    )
    if operation.path.endswith("/batch"):
        copy.body = steered_batch(case.body, real["name"], rng)
    elif operation.path.startswith("/hf/") and operation.body:
        copy.body = {"paths": [*real["path"], "pooling"], "expand": rng.choice(["true", "false"])}
    elif operation.body:
        copy.body = {"access_token": "unused"}
    copy.media_type = next((body.media_type for body in operation.body), None)
    return copy


def test_the_served_document_is_valid_openapi(daemon):
    served = daemon.get("/openapi.json").json()
    assert served == DOCUMENT
    openapi_spec_validator.validate(served, cls=openapi_spec_validator.OpenAPIV31SpecValidator)


@pytest.mark.parametrize("label", sorted(OPERATIONS))
def test_generated_requests_get_documented_answers(api, send, holdings, label):
    rng, statuses = random.Random(SEED), Counter()
    for case in generate(find(api, label)):
        send(case)
        for _ in range(STEERED_COPIES):
            statuses[send(steered(case, holdings, rng)).status_code] += 1
    assert statuses[200] >= statuses.total() / 6, statuses


def test_every_model_and_tensor_is_described_as_documented(api, send, holdings):
    def get(route, query=None, **names):
        names = {key: quote(name, safe="") for key, name in names.items()}
        case = api["/models/{id}" + route]["GET"].Case(path_parameters=names, query=query)
        return send(case).json()

    formats = set()
    for real in holdings:
        model = real["id"][0]
        formats.add(get("", id=model)["format"])
        for route in ("/metadata", "/tensors", "/pretrained", "/stats", "/check"):
            get(route, id=model)
        get("/diff", {"against": "types"}, id=model)
        get("/compatible", {"base": "org/llama"}, id=model)
        for name in real["name"]:
            get("/info/{name}", id=model, name=name)
            get("/tensors/{name}", {"format": "json"}, id=model, name=name)
    listed = DOCUMENT["components"]["schemas"]["ModelSummary"]["properties"]["format"]["examples"]
    assert formats >= set(listed)


@pytest.mark.parametrize(
    "url", ["/models/types/tensors/w?format=json&", "/models/org/llama/files/config.json?"]
)
def test_only_whole_json_is_called_json(daemon, url):
    assert daemon.get(url + "range=0-").headers["Content-Type"] == "application/json"
    assert daemon.get(url + "range=1-").headers["Content-Type"] == "application/octet-stream"


def test_refusals_are_as_documented(api, send, serve, models, tmp_path):
    (tmp_path / "token").write_text("a-secret-of-20-chars\n")
    guarded = serve(models, "--token-file", tmp_path / "token")
    for label in OPERATIONS:
        operation = find(api, label)
        names = {parameter.name: "x" for parameter in operation.path_parameters}
        is_public = operation.definition.raw.get("security") == []
        answer = send(operation.Case(path_parameters=names), guarded)
        refusal = 403 if operation.path.startswith("/repos") else 401
        assert (answer.status_code != refusal) == is_public, label
        foreign = operation.Case(path_parameters=names, headers={"Host": "example.com"})
        assert send(foreign).status_code == 403, label


@pytest.mark.parametrize(
    "spoil",
    [
        lambda page: page.pop("next"),
        lambda page: page.update(surprise=1),
        lambda page: page["models"][0].update(surprise=1),
        lambda page: page["models"][0].update(bytes="12"),
        lambda page: page["models"][0].update(status="error"),
    ],
)
def test_a_wrong_answer_would_be_caught(api, send, spoil):
    case = api["/models"]["GET"].Case()
    answer = send(case)
    page = json.loads(answer.content)
    spoil(page)
    wrong = schemathesis.Response(
        200, answer.headers, json.dumps(page).encode(), answer.request, elapsed=0, verify=True
    )
    with pytest.raises(schemathesis.core.failures.FailureGroup):
        case.validate_response(wrong, checks=CHECKS)
