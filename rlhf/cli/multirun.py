"""`--multirun`: a run for each combination of Hydra's sweeps, one after another."""

import gc
import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice, product
from math import prod
from pathlib import Path

from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException

from models.errors import RunError, UserError, naming
from models.files import storage
from rlhf import console
from rlhf.config.loading import ALL_KEYS, BUNDLED, as_written, flatten, parse_sweep
from rlhf.config.schemas import BaseConfig
from rlhf.runs.files import new_run_dir, read_settings
from rlhf.runs.lock import is_run_folder
from rlhf.secrets import masked

MAX_RUNS = 1000
_MAX_NAME = 120  # characters


def multirun(
    overrides: Sequence[str],
    load: Callable[[Sequence[str]], BaseConfig],
    run: Callable[[BaseConfig], bool],
) -> None:
    """`run` returns whether it has succeeded. The settings of all runs are checked before the first."""
    home, configs = planned_runs(overrides, load)
    failed = []
    for number, (name, config) in enumerate(configs.items(), 1):
        is_finished = _is_finished(config, home / name)
        console.say(f"\nRun {number} of {len(configs)}: {name}{' has finished' * is_finished}", "bold")
        if not (is_finished or run(config)):
            failed.append(name)
        gc.collect()  # the next run would freeze what this one has left

    from rlhf.cli.report.page import report

    with suppress(UserError):  # there may be no folder, if all runs have failed
        console.say("")
        report([str(home)])
    if failed:
        raise RunError(
            "\n  ".join([f"{len(failed)} of {len(configs)} runs did not finish:", *failed])
            + f"\nTo resume them, repeat the command with run.dir={home}"
        )


def planned_runs(
    overrides: Sequence[str], load: Callable[[Sequence[str]], BaseConfig]
) -> tuple[Path, dict[str, BaseConfig]]:
    """The sweep's folder, and each run's settings by the name of its folder in that."""
    choices = {override.partition("=")[0].lstrip("+"): _choices(override) for override in overrides}
    if prod(map(len, choices.values())) > MAX_RUNS:
        raise UserError(f"--multirun makes at most {MAX_RUNS:,} runs")
    swept = sorted(key for key, each in choices.items() if len(each) > 1)
    combinations = [dict(zip(choices, each, strict=True)) for each in product(*choices.values())]
    names = [_name(each[key] for key in swept) for each in combinations]
    for name in (name for name, count in Counter(names).items() if count > 1):
        raise UserError(f"--multirun: several runs would share the folder {name}. Is a value given twice?")
    configs = {}
    for name, combination in zip(names, combinations, strict=True):
        with naming(f"in the run {name}"):
            configs[name] = load(list(combination.values()))
    folder, *others = {config.run.dir for config in configs.values()}
    home = storage.path_of(folder or new_run_dir(), "run.dir")
    if others or is_run_folder(home):
        raise UserError("run.dir: --multirun needs one folder, and makes a run folder in it for each run")
    return home, {name: config.replaced({"run.dir": str(home / name)}) for name, config in configs.items()}


def _choices(override: str) -> list[str]:
    """The plain overrides that this one stands for."""
    if not (parsed := parse_sweep(override)).is_sweep_override():
        return [override]
    key = parsed.get_key_element()
    try:
        if isinstance(pattern := parsed.value(), Glob):
            values = pattern.filter(sorted(x.stem for x in (BUNDLED / parsed.key_or_group).glob("*.yaml")))
        else:
            values = list(islice(parsed.sweep_string_iterator(), MAX_RUNS + 1))
    except HydraException:  # an interval
        values = []
    if not values:
        raise UserError(
            f"{key}: this sweep lists no values. Write them as a,b,c or as range(start,stop,step)"
        )
    return [f"{key}={value}" for value in values]


def _name(overrides: Iterable[str]) -> str:
    """A folder's name that needs no quotes and has no secret, such as `actor.lr-1e-05_run.seed-2`."""
    pairs = (each.lstrip("+").partition("=") for each in overrides)
    text = "_".join(f"{key}-{masked(value, key)}" for key, _, value in pairs) or "run"
    name = re.sub(r"[^\w.+-]+", "_", text, flags=re.ASCII)[:_MAX_NAME]
    return name if name == text else f"{name}-{hashlib.sha256(ascii(text).encode()).hexdigest()[:6]}"


def _is_finished(config: BaseConfig, folder: Path) -> bool:
    """Whether the folder's last launch had these settings, and wrote its result after them."""
    result = folder / (f"model/{storage.WHOLE_MODEL}" if config.trains else "metrics.jsonl")
    if not result.exists():
        return False
    stored, settings = read_settings(folder), flatten(as_written(config), whole=ALL_KEYS)
    is_same = all(stored.get(key) == value for key, value in settings.items())
    return is_same and result.stat().st_mtime >= (folder / "config.yaml").stat().st_mtime
