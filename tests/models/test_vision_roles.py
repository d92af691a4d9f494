"""What else a run does with a model that reads images: other roles, adapters, checkpoints and exports."""

import shutil
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from models.files.classifiers import make_reward_model
from models.files.language_model import write_model
from models.files.storage import write_files
from models.files.tower import is_tower, tower_name
from models.settings import ModelSettings
from rlhf.config.schemas import ReferenceSettings
from rlhf.roles.policy import Policy
from rlhf.roles.selection import reference_role
from tests import oracle, updates, vision_oracle
from tests.ranks import on_ranks
from tests.tiny_vision import PLACEHOLDER, VISION, VISION_VOCAB, write_vision_model
from tests.vision_oracle import FLAT, WIDE, Sample
from workers.settings import ParallelSettings
from workers.spec import WorkerSpec
from workers.training.checkpoint_files import StoredState

pytestmark = pytest.mark.slow

FIRST, SECOND = {"tp": 2, "offload": "all"}, {"pp": 2}  # the layouts before and after a resume
# The family with which `make test` tries each kind of run.
USUAL = {"full": "qwen3_vl_moe", "lora": "idefics3"}
SETTINGS = {
    "full": {"vision": "train"},
    "lora": {"vision": "train", "lora": {"rank": 4}},
    "reward": {"vision": "train"},
    "soft": {"soft_prompt": {"tokens": 3}},
}
SAMPLED = [Sample([[1], WIDE, [9]], [(-1, [[PLACEHOLDER, 12, PLACEHOLDER, 13]])])]


def families_of(kind):
    """Under LoRA, PEFT would fuse the experts' factors, which the text families' tests cover."""
    chosen = [family for family in VISION if not (kind == "lora" and "moe" in family)]
    cases = [pytest.param(x, marks=() if x == USUAL.get(kind) else pytest.mark.sweep) for x in chosen]
    return pytest.mark.parametrize("family", cases)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def write(family):
        published = {"norm_topk_prob": True} if family == "qwen3_vl_moe" else {}
        folder = write_vision_model(tmp_path_factory.mktemp(family), family, **published)
        if published:  # its files have the experts transposed
            stored = load_file(file := folder / "model.safetensors")
            experts = {name: x.mT.contiguous() for name, x in stored.items() if ".experts." in name}
            save_file(stored | experts, file, metadata={"format": "pt"})
        return folder

    return write


def run_of(kind, folder, out, critic):
    """The roles of such a run, whose export is begun in `out`."""
    policy = Policy.open(ModelSettings(path=str(folder), **SETTINGS[kind]))
    if kind == "reward":
        make_reward_model(policy.config)
    write_files(out / "model", policy.description("float32"))
    roles = {"actor": policy.actor("value" if kind == "reward" else "language", updates.ADAM)}
    if kind != "reward":
        roles["reference"] = policy.reference()
    if kind == "full":
        roles["reset"] = reference_role(ReferenceSettings(reset_every=1), policy, True)
        roles["critic"] = replace(
            policy.role("value", updates.ADAM), folder=updates.with_value_head(folder, critic)
        )
    return roles


def begin(runs):
    from models.vision.tower import Tower
    from workers.training.rank import TrainerRank

    encode, calls, records = Tower.forward, Counter(), {}

    def counted(tower, image):
        calls[tower.vision.trained, torch.is_grad_enabled(), image] += 1
        return encode(tower, image)

    Tower.forward = counted
    for key, (roles, out) in runs.items():
        worker = TrainerRank(WorkerSpec(roles, ParallelSettings(**FIRST), micro_tokens=64))
        batch = vision_oracle.batch_of(roles["actor"], FLAT)
        records[key] = record = {
            "sampled": worker.forward("actor", vision_oracle.batch_of(roles["actor"], SAMPLED), 1)
        }
        calls.clear()
        updates.train(worker, "actor", batch, oracle.weighted_sum, updates.LR, 1)
        record["calls"] = Counter(calls)
        vision_oracle.update(worker, "actor")  # a value head and LoRA's B begin at 0, and pass no gradient on
        if "reset" in roles:
            worker.reset("reset")
        for name in sorted(roles.keys() & {"actor", "reset"}):
            updates.save(worker, name, out / name)
        worker.export("actor", out / "model")
        for name, role in roles.items():
            record[name] = (vision_oracle.update if role.optimizer else vision_oracle.forward)(worker, name)
        record["last"] = vision_oracle.forward(worker, "actor")
    return records


def resume(runs):
    from workers.training.rank import TrainerRank

    records = {}
    for key, (roles, out) in runs.items():
        roles = {name: role for name, role in roles.items() if name in ("actor", "reset")}
        worker = TrainerRank(WorkerSpec(roles, ParallelSettings(**SECOND), micro_tokens=64))
        for name in roles:
            worker.load(name, out / name)
        vision_oracle.update(worker, "actor")
        records[key] = {name: vision_oracle.forward(worker, name) for name in roles}
    return records


@pytest.fixture(scope="module")
def played(request, folder_of, tmp_path_factory):
    """`played(kind, family)` is a run's roles, its folder, and by name its ranks' records."""
    chosen = [item for item in request.session.items if item.module is request.module]
    runs = {}
    for key in dict.fromkeys((item.function.kind, item.callspec.params["family"]) for item in chosen):
        out = tmp_path_factory.mktemp(key[0])
        runs[key] = run_of(key[0], folder_of(key[1]), out, tmp_path_factory.mktemp("critic")), out
    first = on_ranks(2, FIRST, begin, runs)
    second = on_ranks(2, SECOND, resume, {key: x for key, x in runs.items() if key[0] in ("full", "lora")})

    def of(*key):
        records = {name: [rank[key][name] for rank in first] for name in first[0][key]}
        records |= {
            f"resumed {name}": [rank[key][name] for rank in second] for name in second[0].get(key, ())
        }
        return *runs[key], records

    return of


def run(kind):
    def mark(test):
        test.kind = kind
        return families_of(kind)(test)

    return mark


def check_resumed(records):
    """The update after the checkpoint moved the outputs, and did so alike in both layouts."""
    before, unbroken = records["actor"][0]["outputs"], records["last"][0]["outputs"]
    assert (before[0][1]["logprobs"] - unbroken[0][1]["logprobs"]).abs().max() > 0.01
    vision_oracle.check_outputs([batch for _, batch in unbroken], records["resumed actor"])


@run("full")
def test_a_trained_tower_goes_into_exports_checkpoints_and_a_reference_that_is_reset(
    family, played, tmp_path
):
    roles, out, records = played("full", family)
    actor = roles["actor"]
    outputs, gradients = vision_oracle.expected(oracle.load(out / "model"), actor)
    for name in "actor", "reset", "resumed reset":
        vision_oracle.check_outputs(outputs, records[name])
    updates.check_gradients(gradients, records["actor"])
    check_resumed(records)

    stored, exported = (load_file(each / "model.safetensors") for each in (actor.folder, out / "model"))
    shapes = [{tower_name(name): x.shape for name, x in each.items()} for each in (stored, exported)]
    assert shapes[0] == shapes[1]
    before, after = ([x for name, x in each.items() if "patch_embed" in name] for each in (stored, exported))
    assert before and not any(torch.equal(old, new) for old in before for new in after)
    (tmp_path / "config.json").write_bytes((out / "model" / "config.json").read_bytes())
    write_model(tmp_path, StoredState(out / "actor").weights(torch.float32), lambda: actor.folder)
    oracle.assert_close(load_file(tmp_path / "model.safetensors"), exported, 0)


@run("full")
def test_the_reference_and_the_critic_keep_the_tower_in_the_files(family, played):
    roles, _, records = played("full", family)
    actor = roles["actor"]
    vision_oracle.check_outputs(
        vision_oracle.expected(oracle.load(actor.folder), actor)[0], records["reference"]
    )
    outputs, gradients = vision_oracle.expected(
        updates.load_critic(actor.folder, roles["critic"].folder), actor
    )
    vision_oracle.check_outputs(outputs, records["critic"])
    updates.check_gradients(
        {name: x for name, x in gradients.items() if not is_tower(name)}, records["critic"]
    )


@run("full")
def test_a_replica_encodes_an_image_once_a_pass_however_many_samples_have_it(family, played):
    roles, _, records = played("full", family)
    images = vision_oracle.batch_of(roles["actor"], FLAT).images.values()
    assert sum(records["calls"], Counter()) == {(True, grad, x): 1 for x in images for grad in (False, True)}


@run("full")
def test_a_sampled_placeholder_is_plain_text(family, played):
    """transformers goes by the id, so there another token gets the placeholder's embedding."""
    roles, _, records = played("full", family)
    model, folder = oracle.load(roles["actor"].folder), roles["actor"].folder
    embedding = model.get_input_embeddings()
    embedding.weight = torch.nn.Parameter(embedding.weight.clone())  # which unties the head
    embedding.weight.data[50] = embedding.weight[PLACEHOLDER]
    logits = model(**vision_oracle.inputs_of(folder, [[1], WIDE, [9, 50, 12, 50]])).logits[0, -4:]
    expected = logits.log_softmax(1)[range(4), SAMPLED[0].runs[0][1][0]]
    oracle.assert_close(records["sampled"][0]["logprobs"], expected)


@run("lora")
def test_under_lora_the_tower_is_trained_in_full_and_the_reference_keeps_the_old_one(family, played):
    roles, out, records = played("lora", family)
    actor = roles["actor"]
    original, merged = oracle.load(actor.folder), oracle.load(out / "model")
    vision_oracle.check_outputs(vision_oracle.expected(original, actor)[0], records["reference"])
    outputs, gradients = vision_oracle.expected(merged, actor)
    vision_oracle.check_outputs(outputs, records["actor"])
    blocks = [block for record in records["actor"] for block in record["blocks"] if is_tower(block[0])]
    oracle.assert_close(
        {name: x for name, _, x in blocks}, {x: gradients[x] for x in filter(is_tower, gradients)}
    )
    adapted = PeftModel.from_pretrained(original, out / "model" / "adapter")
    oracle.assert_close(*(vision_oracle.outputs(each, actor.folder, FLAT) for each in (adapted, merged)))
    check_resumed(records)


@run("reward")
def test_a_reward_model_of_images_is_exported_with_its_tower(family, played):
    roles, out, records = played("reward", family)
    options = {"trust_remote_code": True, "experts_implementation": "eager", "output_loading_info": True}
    model, report = AutoModelForSequenceClassification.from_pretrained(out / "model", **options)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    outputs, gradients = vision_oracle.expected(model, roles["actor"])
    vision_oracle.check_outputs(outputs, records["actor"])
    updates.check_gradients(gradients, records["actor"])


@run("soft")
def test_a_soft_prompt_moves_the_images_along(family, played):
    """It begins as the embeddings of some tokens, so those in front of the prompt give the same."""
    roles, _, records = played("soft", family)
    actor = roles["actor"]
    vision_oracle.check_outputs(
        vision_oracle.expected(model := oracle.load(actor.folder), actor)[0], records["reference"]
    )
    inputs = vision_oracle.inputs_of(actor.folder, [list(actor.adapter.ids), *SAMPLED[0].prompt])
    expected = model(**inputs).logits[0, -1].log_softmax(0)[PLACEHOLDER]
    oracle.assert_close(records["sampled"][0]["logprobs"][0], expected)


@pytest.mark.sweep
@run("full")
def test_vllms_own_class_serves_the_export_as_transformers_reads_it(family, played, tmp_path):
    from tests.rlhf.test_vision_runs import served

    export = shutil.copytree(played("full", family)[1] / "model", tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(export)
    if family == "gemma3":  # vLLM looks these up
        tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    tokenizer.add_tokens([f"w{token}" for token in range(len(tokenizer), VISION_VOCAB)])
    tokenizer.save_pretrained(export)
    text = tokenizer.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}], tokenize=False)
    ((prompt, ids, logprobs),) = on_ranks(1, {}, served, export, text, [WIDE.open()])
    inputs = vision_oracle.inputs_of(export, [[4], WIDE, [2, *ids[:-1]]])
    assert inputs["input_ids"][0].tolist() == prompt + ids[:-1]
    expected = oracle.load(export)(**inputs).logits[0, -3:].log_softmax(1)[range(3), ids]
    oracle.assert_close(torch.tensor(logprobs), expected)
