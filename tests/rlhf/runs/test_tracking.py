"""The real clients, on local files, read back by their own readers; and stand-ins that fail or hang."""

import json
import os
import socket
import sys
import threading
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rlhf import UserError, load_config
from rlhf.runs import tracking
from rlhf.runs.files import json_line
from rlhf.runs.tracking import Tracking, require_clients
from tests.cluster import wait_until
from tests.runs import metrics


@pytest.fixture(autouse=True)
def local_only(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:1")
    with mock.patch.dict(os.environ):  # the clients set variables of their own
        yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


@pytest.fixture
def run(tmp_path):
    (tmp_path / "first try" / "logs").mkdir(parents=True)
    return tmp_path / "first try"


def tracked(run, *overrides):
    return Tracking(load_config(["model.path=m", "data.train=d", *overrides]), run)


def record(run, trackers, step, **values):
    row = {"step": step, "reward/mean": step / 4, **values}
    with (run / "metrics.jsonl").open("a") as file:
        file.write(json_line(row))
    if trackers:
        trackers.log(row)


def scalars(run, name):
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    return [(event.step, event.value) for event in events.Scalars(name)]


def wandb_records(file):
    """Its log is LevelDB's: a header of 7 bytes, then records, which here all lie in the first block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at = file.read_bytes(), 7
    while at < len(data):
        size = int.from_bytes(data[at + 4 : at + 6], "little")
        yield Record.FromString(data[at + 7 : at + 7 + size])
        at += 7 + size


@pytest.mark.slow
def test_the_real_clients_get_every_step_of_a_resumed_run_and_no_secret(run, monkeypatch, capsys):
    monkeypatch.setenv("JUDGE", "sesame-1")
    overrides = ["run.trackers=[tensorboard,wandb,mlflow]", "run.project=lab", "actor.lr=0.5"]
    overrides += ["reward.kwargs.judge=${oc.env:JUDGE}", "reward.kwargs.api_key=sesame-2"]
    overrides += ["reward.fn=['http://me:sesame-3@127.0.0.1:1/score']"]
    nested = {"val/reward/math": 2, "val/reward": 1}  # in MLflow's file store, a name is a path
    with pytest.raises(ZeroDivisionError), tracked(run, *overrides) as trackers:
        record(run, trackers, 1, **{"val/pass@2": 0.5, "actor/loss": float("nan"), **nested})
        raise ZeroDivisionError
    record(run, None, 2)  # which the trackers miss
    with tracked(run, *overrides, "run.steps=3") as trackers:
        record(run, trackers, 3, reward=3, **nested)
    assert capsys.readouterr().out == ""

    expected = [(1, 0.25), (2, 0.5), (3, 0.75)]
    assert scalars(run, "reward/mean") == expected

    client = sys.modules["mlflow"].MlflowClient((run / "mlflow").as_uri())
    (its,) = client.search_runs([client.get_experiment_by_name("lab").experiment_id])
    history = {name: client.get_metric_history(its.info.run_id, name) for name in its.data.metrics}
    curves = {name: sorted([each.step, each.value] for each in points) for name, points in history.items()}
    name, status, settings = its.info.run_name, its.info.status, its.data.params
    assert (name, status) == ("first try", "FINISHED")
    assert (settings["actor.lr"], settings["reward.kwargs.judge"]) == ("0.5", "${oc.env:JUDGE}")
    assert curves == {
        "reward/mean": list(map(list, expected)),
        "reward_": [[3, 3]],
        "val/pass_at_2": [[1, 0.5]],
        "val/reward": [[1, 1], [3, 1]],
        "val/reward.math": [[1, 2], [3, 2]],
    }

    records = [each for file in sorted(run.glob("wandb/offline-*/*.wandb")) for each in wandb_records(file)]
    launches = [each.run for each in records if each.HasField("run")]
    assert {(each.run_id, each.project, each.display_name) for each in launches} == {
        (launches[0].run_id, "lab", "first try")
    }
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.history.item}
        for each in records
        if each.HasField("history")
    ]
    assert [(row["step"], row["reward/mean"]) for row in rows] == expected
    assert [each.exit.exit_code for each in records if each.HasField("exit")] == [1, 0]

    assert not [file for file in run.rglob("*") if file.is_file() and b"sesame" in file.read_bytes()]


def test_tensorboard_forgets_the_steps_that_a_run_has_gone_back_on(run):
    with tracked(run, "run.trackers=[tensorboard]") as trackers:
        for step in 1, 2, 3:
            record(run, trackers, step)
    (run / "metrics.jsonl").write_text(json_line({"step": 1, "reward/mean": 0.25}))
    with tracked(run, "run.trackers=[tensorboard]") as trackers:
        record(run, trackers, 2, **{"reward/mean": 9})
    assert scalars(run, "reward/mean") == [(1, 0.25), (2, 9)]


def test_a_tracker_that_hangs_holds_up_no_step(run, monkeypatch, capsys):
    freed = threading.Event()
    monkeypatch.setitem(tracking.CLIENTS, "wandb", lambda *_: freed.wait(60))
    monkeypatch.setattr(tracking, "PATIENCE_S", 0.1)
    with tracked(run, "run.trackers=[wandb,tensorboard]") as trackers:
        for step in 1, 2:
            record(run, trackers, step)
        wait_until(
            lambda: (mark := run / "logs/tensorboard.json").exists() and '"step": 2' in mark.read_text()
        )
    assert "wandb" in capsys.readouterr().out and scalars(run, "reward/mean") == [(1, 0.25), (2, 0.5)]
    freed.set()
    wait_until(lambda: "wandb" not in [each.name for each in threading.enumerate()])


def test_a_tracker_that_failed_is_tried_again_and_catches_up(run, monkeypatch, capsys):
    real, faults = tracking.CLIENTS["tensorboard"].log, [None, OSError("the disk is away")]

    def log(*arguments):
        if faults and (fault := faults.pop(0)):
            raise fault
        real(*arguments)

    monkeypatch.setattr(tracking.CLIENTS["tensorboard"], "log", log)
    monkeypatch.setattr(tracking, "RETRY_S", 0)
    with tracked(run, "run.trackers=[tensorboard]") as trackers:
        for step in 1, 2, 3:
            record(run, trackers, step)
        wait_until(
            lambda: (mark := run / "logs/tensorboard.json").exists() and '"step": 3' in mark.read_text()
        )
    assert capsys.readouterr().out.count("the disk is away") == 1
    assert scalars(run, "reward/mean") == [(1, 0.25), (2, 0.5), (3, 0.75)]


def test_a_client_that_is_not_installed_and_a_project_without_use_are_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(UserError, match=r"run.trackers: mlflow is not installed.*'\.\[mlflow\]'"):
        require_clients(load_config(["model.path=m", "data.train=d", "run.trackers=[mlflow]"]).run)
    with pytest.raises(UserError, match=r"run\.project would have no effect"):
        load_config(["model.path=m", "data.train=d", "run.trackers=[tensorboard]", "run.project=lab"])


@pytest.mark.slow
def test_a_run_ends_well_though_a_trackers_server_is_down(cluster, task, tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setitem(cluster.environment, "MLFLOW_TRACKING_URI", address)
        monkeypatch.setitem(cluster.environment, "MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        trackers = "run.trackers=[mlflow,tensorboard]"
        output = cluster.run("train", *task, f"run.dir={tmp_path}/run", "run.steps=2", trackers)
    assert "warning: the tracker mlflow failed" in output
    expected = [(row["step"], pytest.approx(row["reward/mean"])) for row in metrics(tmp_path / "run")]
    assert len(expected) == 2 and scalars(tmp_path / "run", "reward/mean") == expected
