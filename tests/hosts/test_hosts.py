"""Jobs on three hosts that share only a network, against the same job on one worker."""

import os
import re
import shutil
import time
from pathlib import Path

import fsspec
import pytest
from moto.server import ThreadedMotoServer

from tests.cluster import ROOT, finish, wait_until
from tests.hosts.network import MODEL, MODEL_VARIABLE, OUTSIDE, SHARED, Network
from tests.hub import serving_hub
from tests.runs import assert_same_steps, assert_same_weights, metrics, write_task
from tests.tiny import read_jsonl

GSM8K = ROOT.parent / "shared/data/gsm8k/test_verl_format.parquet"
STEPS = 8
S3 = {"AWS_ENDPOINT_URL": f"http://{OUTSIDE}:9000", "AWS_EC2_METADATA_DISABLED": "true"}
S3 |= {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "made-up"}
AGENT = """
from pathlib import Path

import rlhf

async def play(row, chat):
    Path("/tmp/has_played").touch()
    async with rlhf.Sandbox() as box:
        observation = (await box.run(["printf", "w7 w8"])).stdout
    messages = list(row["prompt"])
    messages += [await chat(messages), {"role": "user", "content": observation}]
    await chat(messages)
"""


@pytest.fixture(scope="module")
def booted(tmp_path_factory):
    network = Network(tmp_path_factory.mktemp("hosts"))
    network.variables |= S3 | {"HF_ENDPOINT": f"http://{OUTSIDE}:9001"}
    network.start_ray()
    return network


@pytest.fixture
def network(booted):
    booted.start_ray()
    return booted


@pytest.fixture(scope="module")
def job(booted, tiny, tmp_path_factory):
    """`job(name, *overrides)` submits the tiny task, with all its files in the working directory."""
    folder = tmp_path_factory.mktemp("repository")
    model = shutil.copytree(tiny(num_hidden_layers=4, tie_word_embeddings=True), folder / "tiny")
    task = [each.replace(f"{folder}/", "") for each in write_task(folder, model)]
    (folder / "agent.py").write_text(AGENT)
    return lambda name, *overrides: booted.submit(
        folder, *task, f"run.steps={STEPS}", f"run.dir={SHARED}/{name}", *overrides
    )


@pytest.fixture(scope="module")
def alone(booted, job):
    finish(job("alone"))
    return booted.shared / "alone"


def assert_same_run(run, other, steps=STEPS):
    assert_same_steps(run, other, steps)
    assert_same_weights(run / "model", other / "model")


def finish_on(hosts, network, submitted):
    """The job's output, once it has had workers on so many hosts."""
    wait_until(lambda: sum(host.runs("ray::Worker") for host in network.hosts) == hosts or submitted.poll())
    return finish(submitted)


def test_tensor_parallelism_across_hosts(network, job, alone):
    output = finish_on(2, network, job("tp", "cluster.workers=2", "parallel.tp=2", "rollout.tp=2"))
    assert re.search("warning: .*parallel.tp", output)
    assert_same_run(network.shared / "tp", alone)


def test_an_engine_on_a_host_of_its_own(network, job, alone):
    finish_on(3, network, job("apart", "cluster.workers=3", "parallel.pp=2", "rollout.workers=1"))
    assert_same_run(network.shared / "apart", alone)


def test_an_agent_with_its_sandboxes_and_rewards_on_other_hosts(network, job):
    agent = ["agent.fn=agent.py", "rollout.max_response_tokens=40", "agent.max_turn_tokens=5", "run.steps=3"]
    agent += ["data.max_prompt_tokens=20"]
    finish(job("agent-alone", *agent))
    assert [host for host in network.hosts if (host.tmp / "has_played").exists()] == [network.head]
    spread = ["agent.resources.CPU=0", "agent.processes=3", "reward.resources.CPU=0", "reward.processes=2"]
    finish_on(2, network, job("agent", *agent, *spread, "cluster.workers=2"))
    assert any((host.tmp / "has_played").exists() for host in network.hosts[1:])
    messages = read_jsonl(network.shared / "agent/samples/step_1.jsonl")[0]["messages"]
    assert len(messages) == 4 and messages[2]["content"] == "w7 w8"
    assert_same_run(network.shared / "agent", network.shared / "agent-alone", 3)


def test_a_run_on_s3_needs_no_shared_disk_and_resumes_under_another_layout(
    network, job, alone, tmp_path, monkeypatch
):
    for name, value in S3.items():
        monkeypatch.setenv(name, value)
    (server := ThreadedMotoServer(OUTSIDE, 9000, verbose=False)).start()
    try:
        (s3 := fsspec.filesystem("s3", use_listings_cache=False)).mkdir("bucket")
        before = set(network.shared.rglob("*"))
        finish_on(3, network, job("", "run.dir=s3://bucket/run", "cluster.workers=3", "run.steps=4"))
        output = finish(job("", "run.dir=s3://bucket/run", "cluster.workers=2", "parallel.pp=2"))
        s3.get("bucket/run", str(tmp_path / "run"), recursive=True)
    finally:
        server.stop()
    assert "Resuming after step 4" in output and set(network.shared.rglob("*")) == before
    assert_same_run(tmp_path / "run", alone)


def test_a_folder_that_the_hosts_do_not_share_is_refused_before_the_first_step(network, job):
    output = finish(job("", "run.dir=/tmp/own", "cluster.workers=3"), 1)
    assert re.search(r"error: run.dir: .*(birch \(10.77.0.2\)|cedar \(10.77.0.3\))", output), output
    assert not list((network.head.tmp / "own").glob("samples/*"))


def in_mid_run(network, job, name, workers):
    """The job, a host other than the head that it runs on, and the step of its newest checkpoint."""
    submitted, run = job(name, f"cluster.workers={workers}", "run.save_every=1"), network.shared / name
    victim = wait_until(lambda: next((x for x in network.hosts[1:] if x.runs("ray::Worker")), None))
    wait_until((run / "checkpoints/step_2").exists)
    return submitted, victim, max(int(each.name[5:]) for each in run.glob("checkpoints/step_*"))


def assert_nothing_saved_was_lost(output, victim, saved):
    (first, *_) = re.findall("warning: .*", output)
    assert f"{victim.name} ({victim.address})" in first, output
    assert all(int(step) >= saved for step in re.findall(r"Resuming after step (\d+)", output))
    assert [output.count(f"step {step}/{STEPS} ") for step in range(1, saved + 1)] == [1] * saved, output


def test_a_killed_host_is_named_and_the_run_goes_on_without_it(network, job, alone):
    submitted, victim, saved = in_mid_run(network, job, "killed", workers=2)
    victim.kill()
    print(output := finish(submitted))
    assert "Resuming after step" in output
    assert_nothing_saved_was_lost(output, victim, saved)
    assert_same_run(network.shared / "killed", alone)


def test_a_host_that_is_cut_off_for_a_minute_is_named_and_the_run_goes_on(network, job, alone):
    submitted, victim, saved = in_mid_run(network, job, "cut-off", workers=2)
    victim.connect(False)
    time.sleep(60)
    victim.connect(True)
    print(output := finish(submitted))
    assert_nothing_saved_was_lost(output, victim, saved)
    assert_same_run(network.shared / "cut-off", alone)


@pytest.mark.skipif(not GSM8K.exists(), reason="needs GSM8K in ../shared/data/gsm8k")
def test_ppo_on_smollm2_and_gsm8k_with_a_download_on_each_host(network, tmp_path):
    shutil.copy(GSM8K, tmp_path / "gsm8k.parquet")
    settings = [f"model.path={MODEL}", "data.train=gsm8k.parquet", "algorithm=ppo", "run.steps=2"]
    settings += ["batch.prompts=2", "batch.samples_per_prompt=2", "rollout.max_response_tokens=24"]
    settings += ["cluster.workers=2", "parallel.tp=2", f"run.dir={SHARED}/gsm8k"]
    snapshot = Path(os.environ[MODEL_VARIABLE])
    with serving_hub({snapshot.name: snapshot}, (OUTSIDE, 9001)):
        print(finish_on(2, network, network.submit(tmp_path, *settings)))
    rows = metrics(network.shared / "gsm8k")
    assert [row["step"] for row in rows] == [1, 2]
    assert all(row["rollout/logprob_gap"] < 1e-4 and row["critic/grad_norm"] > 0 for row in rows)
    assert (
        sum(any(host.tmp.glob("home/.cache/huggingface/**/model.safetensors")) for host in network.hosts) > 1
    )
    assert (network.shared / "gsm8k/model/model.safetensors").exists()
