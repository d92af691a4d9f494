"""Nothing here imports torch at the top: the process that only hands out the tests reads this file too."""

import gc
import os
import sys

import pytest

os.environ.pop("RAY_ADDRESS", None)  # tests never join a cluster that they did not start
# Their runs mostly wait, so they go early, beside the files whose many ranks can use both cores.
WAITING = ("test_clusters.py", "test_failures.py", "test_storage.py")
# These need no forks, so they go first in the other process. Its server then finds the bytecode compiled.
LIGHT = ("test_pool.py", "test_remote.py")


def pytest_configure(config):
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "1"  # or each new process reads every package's metadata
    if config.option.markexpr != "gpu":  # the others are in float32 on the CPU, on any machine
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        os.environ["OMP_NUM_THREADS"] = "1"  # on tiny tensors a second thread costs more than it computes
        os.environ["HUMMING_DISABLE_PARALLEL_BUILD"] = "1"  # or importing vLLM starts a compiler
        sys.modules["fla"] = None  # transformers would choose its GPU kernels on a CPU too


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make a million objects that live on, which Python would search for garbage all along."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Under `make test` one process has the cluster. Any other file goes, whole, to whichever is free."""
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
        group = "cluster" if "cluster" in item.fixturenames else item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(group))
    if hasattr(config, "workerinput"):  # quick files come last, so that both processes end together
        slow = {item.path for item in items if item.get_closest_marker("slow")}
        items.sort(key=lambda item: not ("cluster" in item.fixturenames and item.path.name in WAITING))
        items.sort(key=lambda item: item.path.name not in LIGHT)
        items.sort(key=lambda item: ("cluster" not in item.fixturenames, item.path not in slow))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Weights that a test leaves to torch are the same each time, whichever tests came before."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """A search through all that earlier files have imported would hold up this one's threads and servers."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(head, **config)` is the folder of a tiny model, written once."""
    from transformers import AutoModelForSequenceClassification

    from tests.tiny import write_tiny_model

    folders = {}

    def folder(head="language", **changes):
        key = repr((head, changes))
        if key not in folders:
            kind = {"kind": AutoModelForSequenceClassification, "num_labels": 1} if head == "value" else {}
            folders[key] = write_tiny_model(tmp_path_factory.mktemp("model"), **kind | changes)
        return folders[key]

    return folder


@pytest.fixture(scope="session")
def cluster():
    from tests.cluster import Cluster

    started = Cluster()
    yield started
    started.close()


@pytest.fixture(scope="session")
def task(tiny, tmp_path_factory):
    """Its model has four tied layers, which suit every layout."""
    from tests.runs import write_task

    return write_task(tmp_path_factory.mktemp("task"), tiny(num_hidden_layers=4, tie_word_embeddings=True))


@pytest.fixture(scope="session")
def unbroken(cluster, task, tmp_path_factory):
    """The folder of six steps of the task on one worker, with the weights after each in `exports/`."""
    run = tmp_path_factory.mktemp("unbroken")
    cluster.run("train", *task, f"run.dir={run}", "run.steps=6", "run.export_every=1", "run.profile=2")
    return run
