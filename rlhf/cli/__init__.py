"""The `rlhf` command. It imports a command's libraries only once that command's settings are right."""

import argparse
import gc
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pkgutil import resolve_name

from models.errors import RunError, UserError
from models.files.storage import client_errors_as_os_errors
from rlhf.cli.commands import COMMANDS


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
        with client_errors_as_os_errors():
            _run(chosen.command, chosen.rest, is_whole_process=argv is None)
    except UserError as error:
        return _fail(f"error: {error}", 2)
    except (RunError, OSError) as error:
        return _fail(f"The run failed: {error}", 1)
    except KeyboardInterrupt as error:
        return _fail(str(error) or "stopped by SIGINT", getattr(error, "status", 130))
    except Exception:  # Python would print it with any credential that it quotes
        return _fail(traceback.format_exc(), 1)
    return 0


def _run(name: str, argv: Sequence[str], is_whole_process: bool) -> None:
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
    if name == "score":
        parser.add_argument("--trust", action="store_true", help="use a run's settings even if they run code")
    takes_all = any(argument.endswith("...") for argument in command.arguments)  # options of verl's too
    as_they_are = takes_all and not {"-h", "--help"} & set(argv)
    options = parser.parse_args(["--", *argv]) if as_they_are else parser.parse_intermixed_args(argv)
    arguments = [getattr(options, argument) for argument in command.arguments]
    function = command.function
    if command.takes_settings:
        from rlhf.config.loading import SCHEMAS, load

        if options.overrides and (variant := command.variants.get(options.overrides[0])):
            name, function = options.overrides.pop(0), variant
        beneath = _settings_of_its_run(options.FILE, options.trust) if name == "score" else None
        arguments.append(
            load(SCHEMAS[name], options.overrides, options.config_name, options.config_dir, beneath)
        )
    quiet = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error", "HF_HUB_DISABLE_TELEMETRY": "1"}
    if not sys.stderr.isatty():
        quiet["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    os.environ.update(quiet | dict(os.environ))
    with ExitStack() as stack:
        with _without_collections():
            if command.has_workers and is_whole_process:
                stack.enter_context(resolve_name("rlhf.head_start:head_start")(arguments[-1]))
            run = resolve_name(function)
        run(*arguments)


@contextmanager
def _without_collections() -> Iterator[None]:
    """Imports make objects that live on, which Python would search for garbage again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _settings_of_its_run(file: str, trusted: bool) -> Callable | None:
    from rlhf.cli.stored import run_holding, stored_settings

    return partial(stored_settings, run, trusted) if (run := run_holding(file)) else None


def _fail(message: str, status: int) -> int:
    from rlhf.console import discard, printable

    try:
        print(printable(message), file=sys.stderr, flush=True)
    except OSError:  # the terminal is gone; the status still tells
        discard(sys.stderr)
    return status
