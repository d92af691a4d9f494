"""How many of verl's example scripts `rlhf from-verl` turns into a command that `rlhf check` accepts.

    python -m benchmarks.verl_scripts FOLDER [PART_OF_A_NAME]

FOLDER has `scripts.json`, which maps a script's name to `{"arguments": [...]}` with relative paths, and
`models.json`, which maps each model's path to its config. Data and tokenizers are stand-ins, and a file
in a folder `geo3k` has an image in each row.
"""

import io
import json
import re
import shlex
import sys
from collections import Counter
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from models.errors import UserError
from rlhf.cli import check
from rlhf.cli.from_verl.command import from_verl
from rlhf.cli.plan.workload import planned_spec
from rlhf.config.loading import SCHEMAS, load
from rlhf.config.schemas import PlanConfig
from rlhf.job import Job
from tests.tiny import BOS, EOS, tiny_tokenizer
from tests.tiny_vision import PLACEHOLDER, QWEN_TOKENS, png, tiny_processor
from workers.layout import check_layout
from workers.memory.choice import choose
from workers.memory.state import ByteCounter

QUESTION = {"role": "user", "content": "w7 w8"}
ROW = {
    "prompt": [QUESTION],
    "messages": [QUESTION, {"role": "assistant", "content": "w9"}],
    "data_source": "openai/gsm8k",
    "reward_model": {"ground_truth": "7"},
}
WITH_IMAGE = ROW | {"data_source": "hiyouga/geometry3k", "images": [{"bytes": png(8, 8)}]}
REWARD = "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n    return 1.0\n"


def write_stand_ins(scripts: dict, models: dict) -> None:
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(QWEN_TOKENS, special_tokens=True)  # as in Qwen's, so that it can teach a Qwen-VL
    tokenizer.chat_template += "{% if reasoning_effort or enable_thinking %}{% endif %}"  # scripts set these
    for path, config in models.items():
        ids = {"bos_token_id": BOS, "eos_token_id": EOS}
        nested = {"text_config": config["text_config"] | ids} if "text_config" in config else {}
        if "vision_config" in config:
            tiny_processor(config["model_type"]).save_pretrained(path)
            ids["image_token_id"] = PLACEHOLDER
        else:
            tokenizer.save_pretrained(path)
        Path(path, "config.json").write_text(json.dumps(config | ids | nested))
    for path in map(Path, set(re.findall(r"[\w./-]+\.(?:parquet|py)\b", json.dumps(scripts)))):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".py":
            path.write_text(REWARD)
        else:
            pq.write_table(pa.Table.from_pylist([WITH_IMAGE if "geo3k" in path.parts else ROW] * 1536), path)


def check_command(command: str, overrides: list[str]) -> None:
    # A tracker's client need not be installed here.
    overrides = [each for each in overrides if not each.startswith(("run.trackers=", "run.project="))]
    config: Any = load(SCHEMAS[command], overrides)
    if command == "eval":  # which `rlhf check` does not take, so these are the checks that it starts with
        check_layout(Job.of(config, weights=False, training=False).spec, config.cluster.workers)
    else:
        check.check(config)


def memory(overrides: list[str]) -> str:
    """The planner's estimate for an RL command as it is printed."""
    config = load(PlanConfig, [*overrides, "cluster.gpu=h100"])
    workers = config.cluster.workers or 8  # verl's default
    choice = choose(planned_spec(config)[0], workers, config.cluster.gpu_bytes, ByteCounter(2))
    return f"{'fits' if choice.fits else 'does not fit'} an H100: {choice.estimate.peak / 2**30:.0f} GiB"


def outcome(arguments: list[str]) -> tuple[str, list[str]]:
    """The kind of result, and the lines that explain it."""
    with redirect_stdout(io.StringIO()) as printed:
        try:
            from_verl(arguments)
        except UserError as error:
            return "no command", [str(error)]
        script = printed.getvalue()
        _, command, *overrides = shlex.split(script.partition("\n\n")[0].replace("\\\n", ""))
        unsupported = script.partition("# Unsupported:\n")[2].partition("\n\n")[0].splitlines()
        try:
            check_command(command, overrides)
        except UserError as error:
            return "refused by check", [str(error).splitlines()[0], *unsupported]
    layout = [each for each in overrides if re.match(r"parallel\.(tp|pp|cp|ep)=|rollout\.tp=", each)]
    planned = re.findall(r"(?:The layout is planned|No layout)[^.]*", script)
    layout += [memory(overrides)] if command == "train" and not planned else []
    return "lacks a feature" if unsupported else "clean", [" ".join(layout + planned), *unsupported]


def main(folder: str, part: str = "") -> None:
    scripts, models = (json.loads(Path(folder, f"{name}.json").read_text()) for name in ("scripts", "models"))
    counts: Counter[str] = Counter()
    with TemporaryDirectory() as scratch, chdir(scratch):
        write_stand_ins(scripts, models)
        for name in [name for name in scripts if part in name]:
            kind, lines = outcome(scripts[name]["arguments"])
            counts[kind] += 1
            print(f"{name}: {kind}", *filter(None, lines), sep="\n    ", flush=True)
    print(
        f"\n{counts.total()} scripts:", ", ".join(f"{count} {kind}" for kind, count in counts.most_common())
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
