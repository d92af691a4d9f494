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
from rlhf.cli.report.curves import curves, phases
from rlhf.cli.report.samples import extremes, find_tokenizer
from rlhf.runs.files import CHANGES, read_lines, read_metrics, read_settings, write_atomically
from rlhf.runs.lock import is_run_folder
from rlhf.runs.symptoms import Symptoms
from rlhf.secrets import masked

MAX_WARNINGS = 8
_SCRIPTS = ("charts.js", "samples.js", "page.js")  # as one script, in this order


def report(folders: Sequence[str]) -> Path:
    """Returns the page, which is `report.html` in the first run's folder."""
    paths = list(dict.fromkeys(storage.path_of(folder, "RUN_DIR") for folder in folders))
    runs = [_read(path) | {"name": name} for path, name in zip(paths, _names(paths), strict=True)]
    target = paths[0] / "report.html"
    try:
        write_atomically(target, _page(runs))
    except OSError as error:
        raise UserError(
            f"cannot write {target}: {error.strerror or error}. Name a writable run first"
        ) from None
    console.say(f"The report is {target}")
    return target


def _read(run: Path) -> dict[str, Any]:
    if not (run / "metrics.jsonl").is_file() and not is_run_folder(run):
        inner = sorted(each.parent for each in run.glob("*/metrics.jsonl"))
        hint = f" Did you mean {inner[-1]}?" if inner else ""
        raise UserError(f"RUN_DIR: {run} is no run folder, since it has no metrics.jsonl.{hint}")
    settings = read_settings(run)
    rows, symptoms = read_metrics(run), Symptoms(silence=settings.get("run.silence") or ())
    warnings = [{"step": row["step"], "text": text} for row in rows for text in symptoms.after(row)]
    tokenizer = find_tokenizer(run, str(settings.get("model.path")))
    samples = list(extremes(run, rows, tokenizer))
    if samples and not tokenizer:
        console.warn(f"{run} has no checkpoint yet, and its model.path is not here: tokens are not coloured")
    return {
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


def _page(runs: list[dict[str, Any]]) -> str:
    """Text from a run enters only as JSON without `<`, and the browser runs no script but these two."""
    assets = files("rlhf.cli.report")
    ours = '"use strict";\n' + "".join((assets / name).read_text("utf-8") for name in _SCRIPTS)
    scripts = {"plotly": get_plotlyjs(), "script": ours}
    digests = (base64.b64encode(hashlib.sha256(each.encode()).digest()).decode() for each in scripts.values())
    return Template((assets / "page.html").read_text("utf-8")).substitute(
        scripts,
        allowed=" ".join(f"'sha256-{digest}'" for digest in digests),
        runs=json.dumps(runs, separators=(",", ":")).replace("<", "\\u003c"),
    )
