"""A policy's way through an update, a checkpoint and both kinds of export, without a cluster."""

from datetime import datetime

from safetensors.torch import load_file

from models.files.storage import files_in, write_files
from models.files.weights import fingerprint
from models.settings import ModelSettings
from rlhf.roles.policy import Policy
from rlhf.runs import checkpoints
from rlhf.runs.step import Progress
from tests import oracle, updates
from workers.spec import WorkerSpec


def described(folder, out, dtype="float32", **settings):
    """The actor's role. `out` gets the small files of an export and of a checkpoint."""
    policy = Policy.open(ModelSettings(path=str(folder), **settings))
    for place in out / "export", out / "checkpoint" / checkpoints.DESCRIPTION:
        write_files(place, policy.description(dtype))
    return policy.actor("language", updates.ADAM)


def update_and_store(role, out, layout, dtype="float32"):
    """On every rank. Returns the worker, and the records of its update and of a pass after that."""
    from workers.training.rank import TrainerRank

    worker = TrainerRank(WorkerSpec({"actor": role}, layout, dtype, micro_tokens=40))
    before = updates.update(worker, "actor")
    worker.export("actor", out / "export")
    updates.save(worker, "actor", out / "checkpoint" / "actor")
    return worker, {"before": before, "after": updates.forward(worker, "actor")}


def export_checkpoint(role, out, name="from_checkpoint"):
    """As `rlhf export` does it. Returns the tensors."""
    if not ((folder := out / "checkpoint") / checkpoints.STATE).exists():
        sums = {name: checkpoints.checksum(path) for name, path in files_in(folder).items()}
        identity = {"model.path": f"sha256:{fingerprint(role.folder)}"}
        checkpoints.Checkpoint(folder, Progress(), identity, sums, datetime.now()).seal()
    checkpoints.export(folder, out / name)
    return load_file(out / name / "model.safetensors")


def both_exports(role, out):
    """The exported tensors, which must be the same from the workers and from their checkpoint."""
    tensors = load_file(out / "export" / "model.safetensors")
    oracle.assert_close(export_checkpoint(role, out), tensors, 0)
    return tensors
