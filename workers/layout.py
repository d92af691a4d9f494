"""Which layouts a set of models can run under."""

from collections.abc import Iterator
from itertools import product
from math import lcm
from typing import TYPE_CHECKING

from models.errors import UserError
from models.families import is_ported
from models.parallel.spans import split_heads
from models.sizes import sizes_of
from workers.cluster.connection import address_of, local_gpus
from workers.settings import ClusterSettings, ParallelSettings
from workers.spec import WorkerSpec

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def count_workers(spec: WorkerSpec, settings: ClusterSettings) -> int:
    """How many workers a run gets, found and checked against its layout without starting Ray."""
    if address_of(settings):
        if settings.workers is None:
            raise UserError(
                "cluster.workers is required on an existing cluster: the number of devices to use"
            )
        workers = settings.workers
    else:
        gpus = local_gpus(settings)
        replica, engine = spec.parallel.replica_size, spec.rollout.tp if spec.rollout else 1
        fewest = replica + spec.engine_workers if spec.engine_workers else lcm(replica, engine)
        workers = settings.workers or gpus or fewest
        if workers > gpus and (gpus or settings.device == "cuda"):
            raise UserError(f"cluster.workers: the run needs {workers} GPUs, and this machine has {gpus}")
    check_layout(spec, workers)
    return workers


def check_layout(spec: WorkerSpec, workers: int) -> None:
    """Refuse a layout that cannot work, with those that can."""
    trainers, engines = workers - spec.engine_workers, spec.engine_workers or workers
    if trainers < 1:
        raise UserError(f"rollout.workers={engines} leaves none of the {workers} workers to train")
    if reason := _obstacle(spec, spec.parallel, trainers):
        options = [f"{each.tp}/{each.pp}/{each.cp}" for each in trainer_layouts(spec, trainers)]
        which = "workers beside rollout.workers" if spec.engine_workers else "workers"
        raise UserError(f"{reason}.\nWith {trainers} {which}, parallel.tp/pp/cp can be {', '.join(options)}.")
    asked = spec.parallel.sequence and "sequence" in spec.parallel.model_fields_set and spec.parallel.tp > 1
    if asked and not any(
        role.head != "classifier" and is_ported(role.config) for role in spec.roles.values()
    ):
        raise UserError("parallel.sequence would have no effect: the model has no port. Set it to false.")
    if spec.rollout and spec.rollout.tp not in (sizes := engine_sizes(spec.roles["actor"].config, engines)):
        raise UserError(
            f"rollout.tp={spec.rollout.tp} must divide the workers ({engines}) and, for vLLM, the model's "
            f"heads and widths.\nIt can be {', '.join(map(str, sizes))}."
        )


def trainer_layouts(spec: WorkerSpec, workers: int) -> Iterator[ParallelSettings]:
    for tp, pp, cp in product(_divisors(workers), repeat=3):
        layout = spec.parallel.model_copy(update={"tp": tp, "pp": pp, "cp": cp, "vpp": 1})
        if not _obstacle(spec, layout, workers):
            yield layout


def engine_sizes(config: "PreTrainedConfig", workers: int) -> list[int]:
    sizes = sizes_of(config)
    kv_heads = sizes.kv_heads
    widths = (sizes.heads, sizes.mlp_width, -(-config.vocab_size // 64) * 64)  # as vLLM pads it
    return [
        tp
        for tp in _divisors(workers)
        if all(width % tp == 0 for width in widths) and max(tp, kv_heads) % min(tp, kv_heads) == 0
    ]


def _obstacle(spec: WorkerSpec, layout: ParallelSettings, workers: int) -> str | None:
    """Why the trainers cannot run under this layout, or `None` if they can."""
    if workers % layout.replica_size:
        return f"parallel.tp x pp x cp is {layout.replica_size}, which must divide the workers ({workers})"
    if layout.vpp > 1 and layout.pp == 1:
        return "parallel.vpp interleaves pipeline stages, so it needs parallel.pp of 2 or more"
    for role in spec.roles.values():
        if role.head == "classifier":
            continue
        if not is_ported(role.config) and layout.pp * layout.cp > 1:
            return (
                f"{role.key} is of the type {role.config.model_type}, which has no port. Automatic tensor "
                "parallelism cannot pipeline it or split tokens, so parallel.pp and parallel.cp must be 1"
            )
        heads, layers = role.config.num_attention_heads, role.config.num_hidden_layers
        if layout.pp * layout.vpp > layers:
            return f"parallel.pp x vpp is {layout.pp * layout.vpp}, but {role.key} has only {layers} layers"
        if layout.tp > heads:
            return f"parallel.tp is {layout.tp}, but {role.key} has only {heads} attention heads"
        fewest = min(
            len(queries) for queries, _ in split_heads(heads, sizes_of(role.config).kv_heads, layout.tp)
        )
        if layout.cp > fewest:
            return f"parallel.cp is {layout.cp}, but a TP rank has only {fewest} heads of {role.key}"
    return None


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
