"""Data, models, checkpoints and exports at URLs, against an S3 server on loopback."""

import json
import logging
import pickle
import re
import secrets
import shutil
from pathlib import Path

import fsspec
import pytest
from moto.server import ThreadedMotoServer

import rlhf
from models.files import storage
from rlhf.cli import main
from rlhf.config.run import RunSettings
from rlhf.data.rows import read_rows
from rlhf.runs import checkpoints, lock
from rlhf.runs.folder import RunFolder
from tests.cluster import finish, wait_until
from tests.rlhf.test_resuming import released_task
from tests.runs import assert_same_steps, assert_same_weights
from tests.tiny import write_jsonl

FORMAT_1 = Path(__file__).parent / "format_1"


class Server:
    """It keeps its objects while it is stopped."""

    def __init__(self):
        self.port = 0
        self.start()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(),
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
        }

    def start(self):
        self._moto = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self._moto.start()
        self.port = self._moto.get_host_and_port()[1]

    def stop(self):
        self._moto.stop()
        self._moto._server.server_close()


@pytest.fixture(scope="module")
def server():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    started = Server()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in started.environment.items():
            patch.setenv(name, value)
        yield started
    started.stop()


@pytest.fixture
def s3(server):
    return fsspec.filesystem("s3", use_listings_cache=False)


@pytest.fixture
def bucket(s3):
    s3.mkdir(name := f"bucket-{secrets.token_hex(4)}")
    return f"s3://{name}"


def prompts_at(url):
    return [(where, row["prompt"]) for where, row in read_rows(url, "data.train", "prompt", quiet=True)]


def test_a_file_a_folder_and_a_glob_give_the_rows_that_are_there_now(s3, bucket):
    def put(name, prompt):
        s3.pipe(f"{bucket}/data/{name}", json.dumps({"prompt": prompt}).encode())

    put("train-0.jsonl", "a"), put("train-1.jsonl", "b"), put("test.jsonl", "c")
    first, second = (f"{bucket}/data/train-{index}.jsonl, line 1" for index in (0, 1))
    assert prompts_at(f"{bucket}/data/train-0.jsonl") == [(first, "a")]
    for url in f"{bucket}/data", f"{bucket}/data/", f"{bucket}/d*/train*":
        assert prompts_at(url) == [(first, "a"), (second, "b")]
    put("train-0.jsonl", "z")
    s3.rm(f"{bucket}/data/train-1.jsonl")
    assert prompts_at(f"{bucket}/data") == [(first, "z")]
    s3.pipe(f"{bucket}/data/train-2.jsonl", b"{")
    with pytest.raises(rlhf.UserError, match=f"^data.train: .*{bucket}/data/train-2.jsonl"):
        prompts_at(f"{bucket}/data")


def test_a_wrong_url_is_named_and_makes_no_local_folder(bucket, task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mistakes = {
        f"data.train={bucket}/none.jsonl": "data.train: cannot read .*no such file",
        f"model.path={bucket}/none": "model.path: cannot read",
        "run.dir=s3://no-such-bucket/run": "run.dir: cannot .* s3://no-such-bucket/run",
        "run.dir=nothing://here": "run.dir: cannot open nothing:// URLs",
        f"run.fork_from={bucket}/none": "run.fork_from: .* neither a checkpoint",
    }
    for mistake, message in mistakes.items():
        with pytest.raises(rlhf.UserError, match=message):
            rlhf.train(rlhf.load_config([*task, "run.dir=local", mistake]))
    assert [path.name for path in tmp_path.iterdir()] == ["local"]


@pytest.mark.slow
def test_a_second_controller_is_refused_and_a_dead_one_is_replaced(s3, bucket, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_S", 0.2)
    path = storage.path_of(bucket, "run.dir")
    with monkeypatch.context() as patient:
        patient.setattr(lock, "SILENT_BEATS", 300)  # the refusal comes with the first
        with lock.Lock(path).held(), pytest.raises(rlhf.UserError, match=r"run\.dir"), lock.Lock(path).held():
            pass
    s3.pipe(f"{bucket}/run.lock", b"a-dead-node 1 0.0")
    with lock.Lock(path).held():
        assert not s3.cat(f"{bucket}/run.lock").startswith(b"a-dead-node")


@pytest.mark.slow
def test_a_controller_that_was_cut_off_and_replaced_writes_nothing_more(s3, bucket, monkeypatch, tmp_path):
    first, second = (RunFolder(RunSettings(dir=f"{bucket}/run")) for _ in range(2))
    monkeypatch.setattr(lock, "BEAT_S", 0.2)
    with pytest.raises(rlhf.RunError, match=r"run\.dir"), first.locked():
        with monkeypatch.context() as cut_off:
            cut_off.setattr(first.lock, "_path", tmp_path / "nowhere")
            first.rewind(0)
            first.record(1, {"by": 1}, [])
            with second.locked():
                second.rewind(0)
                second.record(1, {"by": 2}, [])
                s3.pipe(f"{bucket}/run/run.lock", f"{first.lock._me} 0".encode())  # a heartbeat arrives late
                second.push()
                with pytest.raises(rlhf.RunError):
                    first.push()
        first.record(2, {"by": 1}, [])
    assert json.loads(s3.cat(f"{bucket}/run/metrics.jsonl")) == {"step": 1, "by": 2}


def test_the_parts_of_an_upload_are_equal_but_for_the_last(bucket, monkeypatch):
    path, sizes, mib = pickle.loads(pickle.dumps(storage.path_of(f"{bucket}/big", "run.dir"))), [], 2**20
    call = path.fs.call_s3

    def noting(method, *arguments, **options):
        sizes.extend([len(options["Body"]) // mib] * (method == "upload_part") if "Body" in options else [])
        return call(method, *arguments, **options)

    monkeypatch.setattr(path.fs, "call_s3", noting)
    with path.open("wb", block_size=5 * mib) as file:
        for size in 7, 1, 9:
            file.write(bytes(size * mib))
    assert sizes == [5, 5, 5, 2]


@pytest.mark.slow
def test_a_run_of_the_release_resumes_from_its_last_whole_checkpoint_under_the_new_defaults(
    cluster, server, s3, bucket, tmp_path, monkeypatch
):
    task, run = released_task(tmp_path / "task"), f"{bucket}/run"
    s3.put(str(task / "run"), run, recursive=True)
    s3.rm(f"{run}/checkpoints/step_2/actor/rank_0.bin")
    for name, value in server.environment.items():
        monkeypatch.setitem(cluster.environment, name, value)
    upgrade = ["reward.on_failure=lowest", "run.allow_changes=[reward.on_failure]"]
    output = cluster.run("train", "--resume", run, "--trust", *upgrade, cwd=task)
    assert (
        "actor/rank_0.bin" in output and "Resuming after step 1" in output and "reward.on_failure" in output
    )
    changes = map(json.loads, s3.cat(f"{run}/changes.jsonl").splitlines())
    assert {"step": 2, "key": "reward.on_failure", "before": None, "after": "lowest"} in changes
    assert s3.glob(f"{run}/checkpoints/step_2.damaged-*/state.json") and s3.glob(f"{run}/exports/best_step_*")
    assert "val/reward" in cluster.run("eval", run, "--trust", "run.dir=evaluated", cwd=task)
    cluster.run("train", "--resume", f"{run}/checkpoints/step_1", "--trust", *upgrade, cwd=task)
    for name in "exports/step_2/model.safetensors", "samples/step_2.jsonl":
        assert s3.cat(f"{run}/{name}") == s3.cat(
            f"{run}-from-step_1/{name.replace('exports/step_2', 'model')}"
        )


@pytest.mark.slow
def test_format_1_exports_from_one_url_to_another(s3, bucket, tmp_path):
    s3.put(str(FORMAT_1 / "run"), f"{bucket}/run", recursive=True)
    rlhf.export(f"{bucket}/run", f"{bucket}/out")
    rlhf.export(FORMAT_1 / "run", tmp_path / "local")
    for file in (tmp_path / "local").iterdir():
        assert s3.cat(f"{bucket}/out/{file.name}") == file.read_bytes()
    with pytest.raises(rlhf.UserError, match="is not an empty folder"):
        rlhf.export(f"{bucket}/run", f"{bucket}/out")


@pytest.mark.slow
def test_a_run_outlasts_the_server_and_resumes_from_its_url_alone(
    cluster, server, s3, bucket, task, unbroken, tmp_path, monkeypatch, capfd
):
    given = dict(each.split("=") for each in task)
    s3.put(given["model.path"], f"{bucket}/model", recursive=True)
    s3.put(given["data.train"], f"{bucket}/prompts.jsonl")
    run, loss = f"{bucket}/run", Path(__file__).with_name("sabotage.py")
    command = ["train", *task, f"model.path={bucket}/model", f"data.train={bucket}/prompts.jsonl"]
    command += [f"algorithm.loss={loss}:loss", f"run.dir={run}", "run.steps=6", "run.save_every=2"]
    for name, value in (server.environment | {"SABOTAGE": str(tmp_path)}).items():
        monkeypatch.setitem(cluster.environment, name, value)

    def stop_the_server_within_a_save(step, *overrides):
        (tmp_path / f"pause-in-save-{step}").touch()
        controller = cluster.start(*command, "cluster.workers=2", *overrides)
        written = f"{run}/checkpoints/step_{step}/actor/rank_0.crc"
        wait_until(lambda: (tmp_path / "paused").exists() and s3.exists(written))
        server.stop()
        (tmp_path / "paused").unlink()
        return controller

    try:  # for good
        output = finish(stop_the_server_within_a_save(4, "cluster.stall_s=3"), 1)
    finally:
        server.start()
    assert re.search(r"The run failed: cannot save s3://.*after trying for cluster.stall_s=3", output)
    assert s3.exists(f"{run}/checkpoints/step_4/actor/rank_0.bin")
    assert checkpoints.find(run, "run").progress.step == 2

    shutil.rmtree(storage.cache_for("runs", run))  # as on a fresh machine
    s3.pipe(f"{run}/run.lock", b"")  # spares the wait for a dead holder's silence
    controller, output = stop_the_server_within_a_save(6, "run.export_every=3", "run.profile=3"), ""
    try:  # for a moment
        while "will try again" not in output:
            output += controller.stdout.readline() or pytest.fail(output)
    finally:
        server.start()
    assert "Resuming after step 2" in output
    finish(controller)

    assert main(["report", run]) == 0
    assert main(["score", f"{run}/samples/step_6.jsonl", "--trust"]) == 0
    assert "reward/mean" in capfd.readouterr().out
    s3.get(run, str(copy := tmp_path / "copy"), recursive=True)
    assert_same_steps(copy, unbroken, 6)
    assert_same_weights(copy / "model", unbroken / "model")
    assert_same_weights(copy / "exports/step_3", unbroken / "exports/step_3")
    assert sorted(path.name for path in (copy / "checkpoints").iterdir()) == ["step_4", "step_6"]
    assert all((copy / name).stat().st_size for name in ("report.html", "trace_step_3.json", "config.yaml"))


def test_a_file_url_is_a_path(tmp_path):
    assert prompts_at(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a"}]).as_uri())[0][1] == "a"
