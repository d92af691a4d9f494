"""The `rlhf` command. It imports a command's libraries only once that command's settings are right."""

import argparse
import gc
import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import takewhile
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from models.errors import RunError, UserError
from models.files.storage import client_errors_as_os_errors
from rlhf.cli.commands import COMMANDS, OPTIONS


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 2 for a mistake of the user's, 1 for a failed run, and 128 + n for signal n."""
    parser = argparse.ArgumentParser(
        "rlhf",
        description="RLHF post-training on Ray, Megatron and vLLM.",
        epilog="commands:\n" + "\n".join(f"  {name:<10} {each.help}" for name, each in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    parser.add_argument("rest", nargs=argparse.REMAINDER, metavar="...", help="see rlhf COMMAND --help")
    chosen = parser.parse_args(argv)
    try:
        return _status_of(partial(_run, chosen.command, chosen.rest, is_whole_process=argv is None))
    except KeyboardInterrupt as error:
        return _fail(str(error) or "stopped by SIGINT", getattr(error, "status", 130))


def _status_of(work: Callable[[], None]) -> int:
    """Do the work, and print any error."""
    try:
        with client_errors_as_os_errors():
            work()
    except UserError as error:
        return _fail(f"error: {error}", 2)
    except (RunError, OSError) as error:
        return _fail(f"The run failed: {error}", 1)
    except Exception:  # Python would print it with any credential that it quotes
        return _fail(traceback.format_exc(), 1)
    return 0


def _run(name: str, argv: Sequence[str], is_whole_process: bool) -> None:
    command, options = COMMANDS[name], _parsed(name, argv)
    arguments = [getattr(options, argument) for argument in command.arguments]
    quiet = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error", "HF_HUB_DISABLE_TELEMETRY": "1"}
    if not sys.stderr.isatty():
        quiet["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    os.environ.update(quiet | dict(os.environ))
    # Importing Megatron 0.21 warns that Apex is missing, and makes torch warn that CUDA is.
    warnings.filterwarnings("ignore", module="megatron")
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    if not command.takes_settings:
        return _call(command.function, arguments, head_start=False)

    from rlhf.config.loading import SCHEMAS, load

    overrides = options.overrides
    if name == "replay":
        config = resolve_name("rlhf.cli.replay.settings:to_replay")(options)
        return _call(command.function, [options.RUN, options.step, config], head_start=False)
    if name == "check" and overrides and overrides[0] in ("train", "sft", "rm", "dpo"):  # whose keys it takes
        name = overrides.pop(0)
    settings = partial(
        load,
        SCHEMAS[name],
        name=options.config_name,
        folder=options.config_dir,
        beneath=_settings_of_a_run(name, options),
    )

    def run(config: object) -> None:
        _call(command.function, [*arguments, config], head_start=command.has_workers and is_whole_process)

    if options.multirun:
        from rlhf.cli.multirun import multirun

        return multirun(overrides, settings, lambda config: _status_of(partial(run, config)) == 0)
    return run(settings(overrides))


def _parsed(name: str, argv: Sequence[str]) -> argparse.Namespace:
    command = COMMANDS[name]
    parser = argparse.ArgumentParser(f"rlhf {name}", description=command.help)
    for argument, text in command.arguments.items():
        many = argument.endswith("...")
        parser.add_argument(argument, metavar=argument.rstrip("."), nargs="+" if many else None, help=text)
    if command.takes_settings:
        parser.add_argument(
            "--config-name", "-cn", metavar="NAME", help="a YAML file of settings, such as demo"
        )
        parser.add_argument("--config-dir", "-cd", metavar="DIR", help="where your own such files are")
        parser.add_argument(
            "overrides", nargs="*", default=[], metavar="key=value", help="see docs/settings.md"
        )
    parser.set_defaults(resume=None, multirun=False)
    for flags, description in map(OPTIONS.__getitem__, command.options):
        parser.add_argument(*flags, **description)
    takes_all = any(argument.endswith("...") for argument in command.arguments)  # options of verl's too
    as_they_are = takes_all and not {"-h", "--help"} & set(argv)
    return parser.parse_args(["--", *argv]) if as_they_are else parser.parse_intermixed_args(argv)


def _settings_of_a_run(name: str, options: argparse.Namespace) -> Callable | None:
    """What gives the settings beneath the user's, if the command names a run. That leaves the overrides."""
    places = list(takewhile(_is_a_path, options.overrides[:2])) if name == "eval" else []
    if not (places or options.resume or name == "score"):
        return None
    from rlhf.cli import stored

    del options.overrides[: len(places)]
    if places:
        return partial(stored.to_evaluate, places, options.trust)
    if options.resume:
        has_preset = any(each.lstrip("+").startswith("algorithm=") for each in options.overrides)
        return partial(stored.to_resume, options.resume, name, has_preset, options.trust)
    return partial(stored.to_score, run, options.trust) if (run := stored.run_holding(options.FILE)) else None


def _is_a_path(argument: str) -> bool:
    """And no `key=value` or `~key`."""
    return not re.match(r"[\w.+]+=|~\w", argument) or Path(argument).is_dir()


def _call(function: str, arguments: list[Any], head_start: bool) -> None:
    """With a `head_start`, the settings' workers start while the function is imported."""
    gc.disable()  # imports make objects that live on, which Python would search for garbage again and again
    with resolve_name("rlhf.head_start:head_start")(arguments[-1]) if head_start else nullcontext():
        imported = resolve_name(function)
        gc.freeze()
        gc.enable()
        imported(*arguments)


def _fail(message: str, status: int) -> int:
    from rlhf.console import discard, printable

    try:
        print(printable(message), file=sys.stderr, flush=True)
    except OSError:  # the terminal is gone; the status still tells
        discard(sys.stderr)
    return status
