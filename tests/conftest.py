import os

import pytest
from transformers import AutoModelForSequenceClassification

from tests.tiny import write_tiny_model

os.environ.pop("RAY_ADDRESS", None)  # tests never join a cluster that they did not start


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
