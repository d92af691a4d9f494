import os
import sys
import tempfile
from pathlib import Path

import pytest
from transformers import AutoModelForSequenceClassification

from tests.cluster import Cluster
from tests.runs import write_task
from tests.tiny import write_tiny_model

os.environ.pop("RAY_ADDRESS", None)  # tests never join a cluster that they did not start


def pytest_configure(config):
    if config.option.markexpr != "gpu":  # the others are in float32 on the CPU, on any machine
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        sys.modules["fla"] = None  # transformers would choose its GPU kernels on a CPU too


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `make test` one process has the cluster. Any other file goes, whole, to whichever is free."""
    for item in items:
        group = "cluster" if "cluster" in item.fixturenames else item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(head, **config)` is the folder of a tiny model, written once."""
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
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:  # short, for Unix sockets
        started = Cluster(Path(folder))
        yield started
        started.close()


@pytest.fixture(scope="session")
def task(tiny, tmp_path_factory):
    """Its model has four tied layers, which suit every layout."""
    return write_task(tmp_path_factory.mktemp("task"), tiny(num_hidden_layers=4, tie_word_embeddings=True))


@pytest.fixture(scope="session")
def unbroken(cluster, task, tmp_path_factory):
    """The folder of six steps of the task on one worker, with the weights after each in `exports/`."""
    run = tmp_path_factory.mktemp("unbroken")
    cluster.run("train", *task, f"run.dir={run}", "run.steps=6", "run.export_every=1", "run.profile=2")
    return run
