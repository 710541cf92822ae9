"""The Kubernetes manifests and the Containerfile, as far as they can be checked with no engine."""

import json
import re

import kubernetes_validate
import pytest
import yaml

from support.daemon import ROOT, wait_until
from support.files import Raw, write_safetensors

DEPLOY = ROOT / "deploy"
OBJECTS = list(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))
DEPLOYMENT = OBJECTS[0]
POD = DEPLOYMENT["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]


def patched(original, patch):
    """A strategic merge, for patches whose only merged lists are of named things."""
    if isinstance(original, dict):
        return original | {key: patched(original.get(key), value) for key, value in patch.items()}
    if isinstance(original, list):
        by_name = [{item["name"]: item for item in items} for items in (original, patch)]
        return list(patched(*by_name).values())
    return patch


def validate(manifest):
    kubernetes_validate.validate(manifest, kubernetes_validate.latest_version(), strict=True)


@pytest.mark.parametrize("manifest", OBJECTS, ids=lambda m: f"{m['kind']}-{m['metadata']['name']}")
def test_manifests_fit_the_schema_and_select_the_pods(manifest):
    validate(manifest)
    selector = manifest["spec"]["selector"]
    assert selector.get("matchLabels", selector) == POD["metadata"]["labels"]


def test_the_gpu_patch_applies():
    with_gpu = patched(DEPLOYMENT, yaml.safe_load((DEPLOY / "kubernetes-gpu.yaml").read_text()))
    validate(with_gpu)
    (container,) = with_gpu["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 1}


def test_the_schema_refuses_a_misspelt_field():
    with pytest.raises(kubernetes_validate.ValidationError):
        validate(patched(DEPLOYMENT, {"spec": {"template": {"spec": {"volume": []}}}}))


def test_the_daemon_starts_as_the_pod_starts_it(serve, tmp_path):
    mounts = {mount["name"]: mount["mountPath"] for mount in CONTAINER["volumeMounts"]}
    write_safetensors(tmp_path / "models/m.safetensors", {"t": Raw("U8", [3], b"abc")})
    (tmp_path / "token").mkdir()
    (tmp_path / "token/token").write_text("open-sesame-please")
    command, *arguments = CONTAINER["args"]
    assert command == "serve"
    arguments.remove(f"--listen=0.0.0.0:{CONTAINER['ports'][0]['containerPort']}")
    for name, path in mounts.items():
        arguments = [argument.replace(path, str(tmp_path / name)) for argument in arguments]

    daemon = serve(*arguments)
    wait_until(lambda: daemon.get(CONTAINER["readinessProbe"]["httpGet"]["path"]).status == 200)
    daemon.get(CONTAINER["livenessProbe"]["httpGet"]["path"]).ok()
    assert daemon.tensor("m", "t").status == 401
    assert daemon.tensor("m", "t", {"Authorization": "Bearer open-sesame-please"}).ok() == b"abc"


def test_the_image_is_what_the_pod_expects():
    last_stage = (DEPLOY / "Containerfile").read_text().split("\nFROM ")[-1]
    image = dict(re.findall(r"(?m)^([A-Z]+) (.*)", last_stage))
    account = POD["spec"]["securityContext"]
    assert image["USER"] == f"{account['runAsUser']}:{account['runAsGroup']}"
    assert int(image["EXPOSE"]) == CONTAINER["ports"][0]["containerPort"]
    assert json.loads(image["ENTRYPOINT"]) == ["tensord"]
    assert json.loads(image["CMD"]) == CONTAINER["args"][:2]
