"""A replay's page. It has no script, and every text of the run enters it through `_cell` or `escape`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

_HEADS = {"advantages": "advantage", "sampler_logprobs": "sampler's log-prob"}


def page(found: Mapping[str, Any]) -> str:
    """`found` is what `replay.json` holds."""
    steps = found["steps"]
    norms = [
        {"step": step["step"], "metric": name, **values}
        for step in steps
        for name, values in step["metrics"].items()
        if name.endswith("grad_norm")
    ]
    metrics = [{"metric": name, **values} for name, values in steps[-1]["metrics"].items()]
    parts = [_gradient(role, each) for role, each in found["gradients"].items()]
    parts += [_gap(found["gap"])] if "gap" in found else []
    parts += ["<h2>The run and the replay</h2>", _halves(_table(norms), _table(metrics))]
    return Template((files("rlhf.cli.replay") / "page.html").read_text("utf-8")).substitute(
        title=escape(f"Step {steps[-1]['step']} of {found['run']}"),
        start=escape(
            " with ".join(
                filter(None, [f"Trained again from {found['start']}", " ".join(found["overrides"])])
            )
        ),
        body="\n".join(parts),
    )


def _gradient(role: str, found: Mapping[str, Any]) -> str:
    norms, samples = ", ".join(map(_cell, found["norms"])), found["samples"]
    if not all(map(math.isfinite, found["norms"])):
        note = "It is not finite, so the shares only mark the tokens whose loss or log-prob is not."
    else:
        note = f"A share is a token's or a sample's part of it. They add up to {found['explained']:.1%} here."
    return "\n".join(
        [
            f"<h2>The {escape(role)}'s gradient</h2><p>Its norm in each update: {norms}. {note}</p>",
            '<h3>Samples by their share <small><span class="up">along the gradient</span> '
            '<span class="down">against it</span> <u>gap above 0.1</u></small></h3>',
            *(_sample(each) for each in samples if "tokens" in each),
            _halves(
                "<h3>Tokens by their share</h3>" + _table(found["tokens"]),
                "<h3>The norm by layer</h3>" + _bars(found["layers"]),
            ),
        ]
    )


def _gap(found: Mapping[str, Any]) -> str:
    return (
        "<h2>The sampler's gap</h2><p>The trainer's log-prob less the sampler's, before this step.</p>"
        + _halves(
            "<h3>Tokens by their gap</h3>" + _table(found["tokens"]),
            "<h3>Its mean size by position</h3>" + _bars(found["by_position"]),
        )
    )


def _sample(sample: Mapping[str, Any]) -> str:
    columns = {name: values for name, values in sample["tokens"].items() if name not in ("prompt", "texts")}
    largest, spans = max(map(abs, columns["share"])) or 1, []
    for at, text in enumerate(sample["tokens"]["texts"]):
        own = {name: values[at] for name, values in columns.items()}
        classes = ("up" if own["share"] > 0 else "down") + " gap" * (abs(own.get("gap", 0)) > 0.1)
        strength = abs(own["share"]) / largest
        spans.append(
            f'<span class="{classes}" style="--a:{strength:.2f}" title="{_listed(own)}">{escape(text)}</span>'
        )
    facts = _listed({name: value for name, value in sample.items() if name not in ("share", "tokens")})
    return (
        f'<div class="sample"><b>{sample["share"]:.1%}</b> <small>{facts}</small>'
        f'<div class="prompt">{escape(sample["tokens"]["prompt"])}</div>'
        f'<div class="response">{"".join(spans)}</div></div>'
    )


def _listed(values: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{escape(_HEADS.get(name, name))} {_cell(value, name)}" for name, value in values.items()
    )


def _table(rows: Sequence[Mapping[str, Any]]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    heads = "".join(f"<th>{escape(_HEADS.get(name, name))}</th>" for name in names)
    return _rows(
        [heads, *("".join(f'<td class="{x}">{_cell(row.get(x), x)}</td>' for x in names) for row in rows)]
    )


def _bars(values: Mapping[str, float]) -> str:
    largest = max(filter(math.isfinite, values.values()), default=0) or 1
    widths = {name: x / largest if math.isfinite(x) else 1 for name, x in values.items()}
    return _rows(
        f"<td>{escape(name)}</td><td>{_cell(values[name])}</td>"
        f'<td class="bar"><div style="width:{width:.0%}"></div></td>'
        for name, width in widths.items()
    )


def _rows(rows: Iterable[str]) -> str:
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def _halves(left: str, right: str) -> str:
    return f'<div class="halves"><div>{left}</div><div>{right}</div></div>'


def _cell(value: Any, name: str = "") -> str:
    if isinstance(value, float):
        return f"{value:.1%}" if name == "share" else f"{value:.5g}"
    return "" if value is None else escape(str(value))
