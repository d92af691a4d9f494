"""`reward.resources` and `agent.resources`: plugins on the cluster's nodes."""

import threading

import pytest

from models.errors import UserError
from rlhf.plugins.placement import Placement
from rlhf.plugins.pool import Pool
from rlhf.plugins.runner import Source
from tests.cluster import finish, wait_until
from tests.rlhf.agents.playing import PLUGINS, played
from tests.rlhf.agents.scripts import END
from tests.runs import assert_same_steps, assert_same_weights, metrics

WAITING = """
import pathlib, time

class Waiting:
    def on_batch(self, step, prompts, batch):
        while step.number == 2 and not pathlib.Path("go").exists():
            pathlib.Path("waits").touch()
            time.sleep(0.05)
"""


def test_rewards_on_other_nodes_give_the_local_run_though_the_workers_restart(
    cluster, task, unbroken, tmp_path
):
    (tmp_path / "waiting.py").write_text(WAITING)
    keys = ["reward.resources.CPU=1", "reward.processes=2", "run.steps=3", "run.callbacks=waiting.py:Waiting"]
    process = cluster.start("train", *task, *keys, f"run.dir={(run := tmp_path / 'run')}", cwd=tmp_path)
    wait_until(lambda: process.poll() is not None or (tmp_path / "waits").exists())
    for worker in cluster.workers():
        worker.kill()
    (tmp_path / "go").touch()
    assert "Restart 1" in finish(process)
    assert [row["reward/failed"] for row in metrics(run)] == [0, 0, 0]
    assert_same_steps(run, unbroken, 3)
    assert_same_weights(run / "model", unbroken / "exports/step_3")


def test_episodes_on_a_lost_node_are_played_again_without_blame(cluster, tmp_path, monkeypatch):
    for name, value in cluster.environment.items():
        monkeypatch.setenv(name, value)

    def lose_a_node():
        try:
            wait_until(lambda: len(list(tmp_path.glob("node_*"))) == 2)
            cluster.replace_second_node()
        finally:
            (tmp_path / "go").touch()

    (fault := threading.Thread(target=lose_a_node)).start()
    scripts = {f"on_a_node{count}": ["x" * count] for count in range(1, 5)}
    keys = [f"agent.fn={PLUGINS}/foreign.py", f"cluster.address={cluster.address}", "cluster.workers=1"]
    keys += ["agent.resources.CPU=3", "agent.processes=2"]
    with played(tmp_path, scripts, *keys, in_process=False) as run:
        for name, (text,) in scripts.items():
            episode = getattr(run, name)
            assert (episode.error, episode.reward) == (None, len(text))
            assert (episode.trained, episode.requests) == (text + END, 1)
    fault.join()
    assert len(list(tmp_path.glob("node_*"))) >= 2


@pytest.mark.slow
def test_a_file_that_differs_from_the_controllers_is_refused(tmp_path, monkeypatch):
    (file := tmp_path / "reward.py").write_text("VERSION = 2")
    digests = Placement("reward", resources={"CPU": 1}, entries=[f"{file}:f", "math"]).digests()
    file.write_text("VERSION = 1")
    monkeypatch.setattr(Placement, "digests", lambda _: digests)
    with pytest.raises(UserError, match=str(file)):
        Pool([Source(int, 1, "")], 1, 1, None)


@pytest.mark.slow
def test_a_private_ray_is_refused():
    with pytest.raises(UserError, match=r"reward\.resources.*cluster\.address"):
        Pool([], 1, 1, None, placement=Placement("reward", resources={"CPU": 1}))
