"""The client, while versions are being published."""

import numpy as np
import pytest

import tensord
from support import loras
from support.hub import cache_snapshot, weights, write
from tensord.engines.ranks import check_one_revision, pin_of


def add_version(store, number):
    files = {"model.safetensors": weights(number)}
    return cache_snapshot(store, "acme/m", str(number) * 40, files)


@pytest.mark.parametrize("name", ["acme/m", "acme/m@v1", "acme/m@" + "1" * 40])
def test_an_open_model_outlasts_a_move_of_main(serve, tmp_path, name):
    write(add_version(tmp_path, 1), {"refs/v1": b"1" * 40})
    daemon = serve(tmp_path)
    with tensord.safe_open(f"{daemon.url}/models/{name}", framework="np") as model:
        add_version(tmp_path, 2)
        daemon.rescan()
        assert tensord.load(f"{daemon.url}/models/acme/m", framework="np")["w"][0] == 2
        assert model.get_tensor("w")[0] == 1
        model.source.verify()


def test_so_does_its_adapter(serve, tmp_path):
    base, factors = loras.llama("F32"), loras.pair(loras.Q, 32, 32)
    loras.write_base(tmp_path / "base", base)
    folder = tmp_path / "models--acme--tuned"
    for commit, arrays in {"1": factors, "2": {k: 2 * v for k, v in factors.items()}}.items():
        loras.write_peft(folder / "snapshots" / (commit * 40), arrays)
    write(folder, {"refs/main": b"1" * 40})
    daemon, name = serve(tmp_path), f"{loras.Q}.weight"
    with tensord.safe_open(f"{daemon.url}/models/base", framework="np", lora="acme/tuned") as model:
        write(folder, {"refs/main": b"2" * 40})
        daemon.rescan()
        np.testing.assert_array_equal(
            model.get_tensor(name), loras.applied(base[name], factors, 1.5)
        )


def test_ranks_notice_that_a_tag_has_moved_between_them(serve, tmp_path):
    add_version(tmp_path, 1)
    folder = add_version(tmp_path, 2)
    daemon, pins = serve(tmp_path), []
    for commit in (b"1", b"2"):
        write(folder, {"refs/prod": commit * 40})
        daemon.rescan()
        with tensord.safe_open(f"{daemon.url}/models/acme/m@prod", framework="np") as model:
            pins.append(pin_of(model.source))
    with pytest.raises(tensord.Error, match="two revisions"):
        check_one_revision(pins)


@pytest.mark.parametrize("revision", ["v1", "1" * 40, "bf16"])
def test_a_revision_as_the_hub_means_it_is_refused_with_the_cure(serve, tmp_path, revision):
    write(add_version(tmp_path, 1), {"refs/v1": b"1" * 40})
    url = f"{serve(tmp_path).url}/models/acme/m"
    with pytest.raises(tensord.Error, match="ORG/NAME@TAG.*`dtype`"):
        tensord.load(url, framework="np", revision=revision)
    with pytest.raises(tensord.Error, match="start over"):
        tensord.load(url, framework="np", revision="0" * 32)


def test_a_repo_name_is_not_taken_for_a_host():
    with pytest.raises(tensord.Error, match="by its URL: http://HOST:PORT/models/ID"):
        tensord.load("acme/m", framework="np")
