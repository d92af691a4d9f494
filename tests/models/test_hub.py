"""Models on a hub that a loopback server plays."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

from models.errors import UserError
from models.files import hub as client
from models.files import storage
from models.files.source import locate, used_files
from models.files.weights import fingerprint, open_weights, write_weights
from models.settings import ModelSettings
from rlhf.roles.policy import Policy
from tests.hub import REASON, serving_hub
from workers import model_files

NAME, FIRST, SECOND = "owner/model", "1" * 40, "2" * 40


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    commits = {FIRST: shutil.copytree(tiny(), tmp_path / "first"), SECOND: tiny(vocab_size=60)}
    with serving_hub(commits) as server:
        server.branches["v2"] = SECOND
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.removeprefix(constants.ENDPOINT)
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", constants.ENDPOINT + files)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(client, "COMMITS", {})
        monkeypatch.setattr(model_files.Seat, "here", lambda: "far")
        yield server


def on_a_node(role, files, expected):
    model_files._provide(role, files, expected)
    return role.local_folder()


def test_a_gated_models_refusal_has_the_hubs_reason_and_the_cure(hub):
    hub.is_gated = True
    with pytest.raises(UserError, match=f"(?s)^model.path: {NAME} .*{REASON}.*HF_TOKEN"):
        locate(NAME, "model.path")


def test_a_revision_is_a_branch_or_a_commit(hub):
    for name, commit in (NAME, FIRST), (f"{NAME}@v2", SECOND), (f"{NAME}@{SECOND}", SECOND):
        assert fingerprint(locate(name, "model.path")) == fingerprint(hub.commits[commit])
    with pytest.raises(UserError, match=f"^model.path: {NAME}@v3"):
        locate(f"{NAME}@v3", "model.path")


def test_every_node_has_the_controllers_commit_after_main_has_moved(hub, tmp_path, monkeypatch):
    role = Policy.open(ModelSettings(path=NAME)).role("language")
    files, expected = used_files(role.folder), fingerprint(hub.commits[FIRST])
    hub.branches["main"] = SECOND
    assert locate(NAME, "critic.path") == role.folder

    (role.folder / "model.safetensors").unlink()  # the same path on another node, half downloaded
    assert fingerprint(on_a_node(role, files, expected)) == expected

    shutil.rmtree(tmp_path / "cache")  # a node with a home of its own
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "other"))
    client.COMMITS.clear()
    assert fingerprint(folder := on_a_node(role, files, expected)) == expected
    assert folder.is_relative_to(tmp_path / "other")


def test_a_node_with_other_weights_under_the_same_path_is_named(hub):
    role = Policy.open(ModelSettings(path=str(hub.commits[FIRST]))).role("language")
    with pytest.raises(UserError, match=f"far: model.path: {role.folder}"):
        on_a_node(role, [], fingerprint(hub.commits[SECOND]))


@pytest.mark.parametrize("refusal", [None, 401, 403, 429, 500])
def test_a_full_cache_serves_without_the_hub(hub, refusal, monkeypatch):
    folder = locate(NAME, "model.path")
    client.COMMITS.clear()
    hub.refusal = refusal
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", refusal is None)
    assert locate(NAME, "model.path") == folder
    with pytest.raises(UserError, match=r"^model.path: owner/other"):
        locate("owner/other", "model.path")


def test_an_adapter_names_its_base_and_commit_as_peft_does(hub, tmp_path):
    Policy.open(ModelSettings(path=f"{NAME}@v2", lora={"rank": 2})).describe(tmp_path / "out", "float32")
    (config,) = (json.loads(file.read_text()) for file in tmp_path.glob("out/*/adapter_config.json"))
    assert (config["base_model_name_or_path"], config["revision"]) == (NAME, SECOND)


@pytest.mark.parametrize("at_a_url", [False, True])
def test_the_shards_of_the_index_and_all_templates_are_fetched_and_nothing_else(hub, at_a_url, tmp_path):
    source = hub.commits[FIRST]
    tensors = {name: each.clone() for name, each in load_file(source / "model.safetensors").items()}
    (source / "model.safetensors").unlink()
    write_weights(source, tensors.items(), file_bytes=50_000)
    for shard in source.glob("model-*"):
        shard.rename(source / shard.name.replace("model-", "part-"))
    (index := source / "model.safetensors.index.json").write_text(
        index.read_text().replace("model-", "part-")
    )
    extra = ["additional_chat_templates/tools.jinja", "tokenizer.model"]
    unwanted = ["consolidated.safetensors", "original/params.json"]
    storage.write_files(source, dict.fromkeys(extra + unwanted, b"{}"))
    name = NAME
    if at_a_url:
        for file, path in storage.files_in(source).items():
            storage.copy_file(path, storage.path_of(name := f"memory://{tmp_path.name}", "") / file)

    folder = locate(name, "model.path")
    assert storage.files_in(folder).keys() == storage.files_in(source).keys() - unwanted
    torch.testing.assert_close({name: each[:] for name, each in open_weights(folder).items()}, tensors)
    before = fingerprint(source)
    next(source.glob("part-*")).write_bytes(b"other")
    assert fingerprint(folder) == before != fingerprint(source)
