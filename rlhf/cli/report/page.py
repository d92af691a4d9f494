"""Reading the runs, and writing the page."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from plotly.offline import get_plotlyjs

from models.errors import UserError
from models.files import storage
from rlhf import console
from rlhf.cli.report.curves import Rows, curves, phases
from rlhf.cli.report.samples import extremes, find_tokenizer
from rlhf.cli.report.scores import HEADS, best_scores
from rlhf.config.loading import flatten
from rlhf.runs.files import CHANGES, read_lines, read_metrics, read_settings, refusing, write_atomically
from rlhf.runs.lock import is_run_folder
from rlhf.runs.symptoms import Symptoms
from rlhf.secrets import masked

MAX_WARNINGS = 8
_SCRIPTS = ("charts.js", "samples.js", "page.js")  # as one script, in this order


def report(folders: Sequence[str]) -> Path:
    """Print the best scores of these runs, or folders of runs. Returns their page, in the first folder."""
    given = [storage.path_of(folder, "RUN_DIR") for folder in folders]
    paths = list(dict.fromkeys(run for folder in given for run in _runs_in(folder)))
    names, settings = _names(paths), [flatten(read_settings(path)) for path in paths]
    metrics = list(map(read_metrics, paths))
    runs = list(map(_described, paths, names, settings, metrics))
    scores = best_scores(list(zip(names, settings, metrics, strict=True)))
    console.show_table(HEADS, scores)
    target = given[0] / "report.html"
    with refusing(f"cannot write {target}", "Name a writable run first"):
        write_atomically(target, _page(runs, scores))
    console.say(f"The report is {target}")
    return target


def _runs_in(folder: Path) -> list[Path]:
    """The folder itself if it is a run's, or else those in it that are, as after `--multirun`."""
    if (folder / "metrics.jsonl").is_file() or is_run_folder(folder):
        return [folder]
    inner = {file.parent for name in ("metrics.jsonl", "run.lock*") for file in folder.glob(f"*/{name}")}
    if not inner:
        raise UserError(f"RUN_DIR: {folder} is no run folder, and holds none")
    return sorted(inner)


def _described(run: Path, name: str, settings: dict[str, Any], rows: Rows) -> dict[str, Any]:
    """What the page's scripts get of a run."""
    symptoms = Symptoms(silence=settings.get("run.silence") or ())
    warnings = [{"step": row["step"], "text": text} for row in rows for text in symptoms.after(row)]
    tokenizer = find_tokenizer(run, str(settings.get("model.path")))
    samples = list(extremes(run, rows, tokenizer))
    if samples and not tokenizer:
        console.warn(f"{run} has no checkpoint yet, and its model.path is not here: tokens are not coloured")
    return {
        "name": name,
        "steps": rows[-1]["step"] if rows else 0,
        "tables": curves(rows),
        "changes": read_lines(run / CHANGES),
        "phases": phases(rows),
        "warnings": warnings[-MAX_WARNINGS:],
        "samples": samples,
        "settings": {key: json.dumps(value, default=str) for key, value in masked(settings).items()},
    }


def _names(paths: list[Path]) -> list[str]:
    """As little of the paths' ends as tells them apart."""
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [str(Path(*path.parts[-depth:])) for path in paths]


def _page(runs: list[dict[str, Any]], scores: list[list[str]]) -> str:
    """Text from a run enters only as JSON without `<`, and the browser runs no script but these two."""
    assets = files("rlhf.cli.report")
    ours = '"use strict";\n' + "".join((assets / name).read_text("utf-8") for name in _SCRIPTS)
    scripts = {"plotly": get_plotlyjs(), "script": ours}
    digests = (base64.b64encode(hashlib.sha256(each.encode()).digest()).decode() for each in scripts.values())
    return Template((assets / "page.html").read_text("utf-8")).substitute(
        scripts,
        allowed=" ".join(f"'sha256-{digest}'" for digest in digests),
        runs=_as_json(runs),
        scores=_as_json([HEADS, *scores]),
    )


def _as_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
