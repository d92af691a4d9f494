"""Every causal language model that both transformers and vLLM know, at a tiny size, on two CPU ranks.

    python -m tests.sweep [MODEL_TYPE ...]

Each must either be refused before any worker starts, or equal transformers to 1e-4: in its log-probs and
gradients under tensor parallelism, and in the sampler's log-probs after a weight sync. Without arguments,
it rewrites the table in docs/models.md. It fails if any model does neither.
"""

import gc
import os
import re
import sys
import tempfile
from collections import defaultdict
from itertools import batched
from pathlib import Path

os.environ.update(CUDA_VISIBLE_DEVICES="-1", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")

import torch
from safetensors.torch import load_file

from models.errors import UserError
from models.families import is_ported, require_supported
from models.families.engines import unreplayable, unsamplable
from models.sizes import is_mixture
from tests import oracle, updates
from tests.every_family import known_to_both, load_oracle, refusable_config, write_family
from tests.ranks import on_ranks
from workers.layout import check_layout, trainer_layouts
from workers.settings import ParallelSettings
from workers.spec import Sampling, WorkerSpec

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
FAMILIES_PER_START = 16  # of the ranks, whose first engine takes far longer than the later ones
KINDS = ["ported", "automatic", "no RL", "refused"]


def prepare(model_type, folder):
    """The spec of the family's workers. Raises a `UserError` if it is refused."""
    if config := refusable_config(model_type):
        require_supported(config, "")
    role = oracle.role_of(write_family(folder, model_type), optimizer=updates.ADAM)
    require_supported(role.config, "")
    engine = {} if unsamplable(role.config, on_gpu=False) else updates.engine(2)
    return WorkerSpec({"actor": role}, ParallelSettings(tp=2), micro_tokens=24, **engine)


def on_two_ranks(specs):
    """Each family's results go to its folder at once, so that they outlast a later family's crash."""
    from vllm.distributed import destroy_model_parallel
    from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT

    for spec in specs:
        torch.save(run(spec), result_files(spec)[torch.distributed.get_rank()])
        destroy_model_parallel()  # vLLM makes a group for experts only if its first model has some
        _ROPE_DICT.clear()  # its modules would serve the next model too, and GLM changes them
        gc.collect()
        torch.distributed.barrier()


def run(spec):
    from workers.launch import build_rank
    from workers.weight_sync import load_engine

    (trainer, engine), actor, samples = build_rank(spec), spec.roles["actor"], None
    if not is_ported(actor.config):
        (actor.folder / "export").mkdir(exist_ok=True)
        trainer.export("actor", actor.folder / "export")
    if engine:
        load_engine(trainer, engine, 0)
        sampling = Sampling(2, 12, (), updates.TEMPERATURE)
        samples = updates.generate(engine, updates.PROMPTS, [0, 10, 20], sampling)
    return updates.update(trainer, "actor"), samples


def result_files(spec):
    return [spec.roles["actor"].folder / f"rank_{rank}.pt" for rank in range(2)]


def run_all(specs):
    """The error of each family that ended the ranks. They start again with the next."""
    waiting, errors = dict(specs), {}
    while waiting:
        try:
            on_ranks(2, {"tp": 2}, on_two_ranks, list(waiting.values()))
            break
        except AssertionError as error:
            unfinished = [name for name, x in waiting.items() if not all(map(Path.exists, result_files(x)))]
            if not unfinished:  # the fault lies in the order of their collectives
                return errors | dict.fromkeys(waiting, error)
            errors[unfinished[0]] = error
            waiting = {name: waiting[name] for name in unfinished[1:]}
    return errors


def compare(spec):
    """Raises if the results differ from transformers'."""
    check_layout(spec, 2)
    actor, ranks = spec.roles["actor"], [torch.load(file, weights_only=False) for file in result_files(spec)]
    model, records = load_oracle(actor.folder), [record for record, _ in ranks]
    updates.check_update(model, records, lambda name: re.sub(r"^language_model\.|text_model\.", "", name))
    if samples := ranks[0][1]:
        expected = oracle.outputs(model, samples, updates.TEMPERATURE)["logprobs"]
        oracle.assert_close(samples["sampler_logprobs"], expected)
    if not is_ported(actor.config) and model.config.model_type == actor.config.model_type:
        stored = actor.folder / "text" if (actor.folder / "text").exists() else actor.folder
        oracle.assert_close(
            *(load_file(x / "model.safetensors") for x in (actor.folder / "export", stored)), 0
        )


def row_of(spec):
    """The kind of outcome, a remark, and whether a mixture has expert parallelism and routing replay."""
    config = spec.roles["actor"].config
    kind, remark = "ported" if is_ported(config) else "automatic", ""
    if reason := unsamplable(config, on_gpu=True):
        kind, remark = "no RL", f": {reason}"
    elif reason := unsamplable(config, on_gpu=False):
        remark = f", with RL only on a GPU: {reason}"
    if not is_mixture(config):
        return kind, remark, "", ""
    divided = any(layout.ep > 1 for layout in trainer_layouts([spec.roles["actor"]], spec.parallel, 2))
    return kind, remark, "yes" if divided else "no", "no" if unreplayable(config) else "yes"


def sweep(names, folder):
    """Each family with its row of the table, or with the exception that it ends in."""
    specs = {}
    for name in names:
        try:
            specs[name] = prepare(name, folder / name)
        except UserError as error:
            yield name, error if "cannot build" in str(error) else ("refused", in_general(str(error)), "", "")
        except Exception as error:
            yield name, error
    errors = run_all(specs)
    for name, spec in specs.items():
        try:
            yield name, errors.get(name) or compare(spec) or row_of(spec)
        except Exception as error:
            yield name, error


def in_general(refusal):
    """Without the names of the model and its tensors, so that alike refusals share a row."""
    reason = re.sub(r"^: (model_type \S+ is not supported: )?|\. There are ports.*", "", refusal)
    return ": " + re.sub(r"^model_type \S+", "it", re.sub(r"model\.\S+", "a weight", reason))


def table(rows):
    lines = ["| outcome | expert parallelism | routing replay | `model_type` |", "|---|---|---|---|"]
    for (kind, remark, *experts), names in sorted(
        rows.items(), key=lambda item: (KINDS.index(item[0][0]), item[0][1], -len(item[1]))
    ):
        cells = [kind + remark, *experts, ", ".join(f"`{name}`" for name in sorted(names))]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def main(names):
    rows, faults = defaultdict(list), []
    for some in batched(names or known_to_both(), FAMILIES_PER_START):
        with tempfile.TemporaryDirectory() as folder:
            for name, found in sweep(some, Path(folder)):
                if isinstance(found, Exception):
                    faults.append(name)
                    found = "FAULT", f"{type(found).__name__} {str(found)[-900:]}"
                else:
                    rows[found].append(name)
                print("##", name, *found, flush=True)
    if faults:
        sys.exit(f"These neither equal transformers nor are refused: {', '.join(faults)}")
    if not names:
        PAGE.write_text(re.sub(r"\| outcome \|.*\n(\|.*\n)*", lambda _: table(rows), PAGE.read_text()))


if __name__ == "__main__":
    main(sys.argv[1:])
