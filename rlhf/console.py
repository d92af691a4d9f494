"""What a run shows. Users' and models' text is printed as text: no markup, control characters or secrets."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import IO, TYPE_CHECKING

from rich.console import Console
from rich.status import Status
from rich.table import Column, Table
from rich.text import Text

from rlhf.secrets import redacted
from rlhf.signals import repeating

if TYPE_CHECKING:
    from PIL.Image import Image


class _Console(Console):
    """A closed pipe or terminal ends the output, and not the run."""

    def _write_buffer(self) -> None:
        try:
            super()._write_buffer()
        except OSError:
            discard(self.file)


def discard(stream: IO[str]) -> None:
    """From now on, what is written to this stream goes nowhere."""
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


_console = _Console(soft_wrap=True, highlight=False)
_spinners: list[tuple[Status, str]] = []  # with their texts, the innermost last
_PROGRESS_LINE_S = 30.0
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}

# metric -> its label and format in a step's line
_SHOWN = {
    "reward/mean": ("reward", ".3f"),
    "actor/ref_kl": ("kl", ".4f"),
    "actor/teacher_kl": ("teacher kl", ".4f"),
    "actor/entropy": ("entropy", ".2f"),
    "response/mean_tokens": ("length", ".1f"),
    "agent/turns": ("turns", ".1f"),
    "critic/loss": ("critic", ".3f"),
    "actor/grad_norm": ("grad", ".3g"),
    "rollout/logprob_gap": ("gap", ".0e"),
    "val/reward": ("validation", ".3f"),
    "val/teacher_kl": ("validation teacher kl", ".4f"),
    "perf/tokens_per_s": ("tokens/s", ",.0f"),
}


def printable(text: str) -> str:
    return redacted(text).translate(_CONTROLS).encode(errors="backslashreplace").decode()


def shortened(text: str, limit: int) -> str:
    """The text, with a mark in the place of its middle if it has more than so many characters."""
    half, surplus = limit // 2, len(text) - limit
    return text if surplus <= 0 else f"{text[:half]}\n[{surplus:,} characters left out]\n{text[-half:]}"


def say(text: str, style: str = "") -> None:
    _console.print(Text(printable(text), style))


def picture(image: "Image", columns: int = 48) -> None:
    """A small copy in half blocks, two pixels to a character, where the output has colours."""
    if not _console.color_system or _console.no_color:
        return
    scale = min(columns, _console.width) / max(image.size)
    width, lines = max(round(image.width * scale), 1), max(round(image.height * scale / 2), 1)
    pixel = image.resize((width, 2 * lines)).getpixel
    for line in range(lines):
        cells = (
            ("\u2580", f"rgb{pixel((x, 2 * line))} on rgb{pixel((x, 2 * line + 1))}".replace(", ", ","))
            for x in range(width)
        )
        _console.print(Text.assemble(*cells))


def warn(text: str) -> None:
    say(f"warning: {text}", "yellow")


@contextmanager
def working(text: str, lasting: bool = True) -> Iterator[None]:
    """A spinner on a terminal. Elsewhere a line, if `lasting`."""
    if _console.is_terminal:
        with _console.status(Text(printable(text))) as status, ExitStack() as stack:
            _spinners.append((status, text))
            stack.callback(_spinners.pop)
            yield
        return
    if lasting:
        say(f"{text} ...")
    yield


@contextmanager
def progress(text: str, share_done: Callable[[], float]) -> Iterator[None]:
    """Shows how far a long phase has come, and the time left: by the spinner, or in a line now and then."""
    started, spinners = time.monotonic(), _spinners[-1:]

    def show() -> None:
        seconds, share = time.monotonic() - started, min(share_done(), 1)
        left = f", about {_clock(seconds * (1 - share) / share)} left" if share else ""
        line = f"{text}: {share:.0%} after {_clock(seconds)}{left}"
        for status, title in spinners:
            status.update(Text(printable(f"{title}. {line}")))
        if not spinners:
            say(f"  {line}", "dim")

    with repeating(show, 1 if spinners else _PROGRESS_LINE_S):
        yield
    for status, title in spinners:
        status.update(Text(printable(title)))


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def show_step(step: int, steps: int, metrics: Mapping[str, float]) -> None:
    cells = [f"step {step:>{len(str(steps))}}/{steps}"]
    cells += [f"{label} {metrics[name]:{form}}" for name, (label, form) in _SHOWN.items() if name in metrics]
    cells += [
        f"{name.replace('/', ' ')} {value:.3f}"
        for name, value in metrics.items()
        if name.endswith(("/loss", "/accuracy"))
        and not name.startswith(("actor/", "critic/", "reward/", "val/reward"))
    ]
    if failed := metrics.get("reward/failed", 0) + metrics.get("val/failed", 0):
        cells.append(f"failed {failed:g}")
    if outages := metrics.get("reward/outages", 0) + metrics.get("val/outages", 0):
        cells[-1] += f" ({outages:g} by outages)"
    if seconds := metrics.get("time/step"):
        cells.append(f"{seconds:.1f} s")
        if step < steps:
            cells.append(f"{_clock(seconds * (steps - step))} left")
    say("  ".join(cells))


def show_table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """The first column is aligned to the left, and the others to the right."""
    first, *others = (Text(printable(head)) for head in heads)
    columns = [Column(first), *(Column(head, justify="right") for head in others)]
    table = Table(*columns, box=None, padding=(0, 0, 0, 2))
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    _Console(width=1000).print(table)  # a narrow terminal would cut overrides short


@contextmanager
def noise_to(log: Path) -> Iterator[None]:
    """Libraries write to standard error from C++ and from child processes too, so the descriptor moves."""
    sys.stderr.flush()
    original = os.dup(2)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        sys.stderr.flush()
        os.dup2(original, 2)
        os.close(original)
