"""How a run's `sandbox.*` reach the controller's callbacks and the plugins' processes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from rlhf.config.sandbox import SandboxSettings
from rlhf.plugins.runner import Plugin, Source
from rlhf.sandbox.box import Sandbox, require_program, working_backend
from rlhf.sandbox.folder import remove_abandoned


@contextmanager
def sandbox_defaults(settings: SandboxSettings) -> Iterator[None]:
    """Within this block, sandboxes have these settings, here and in each source that goes `with_sandbox`."""
    before, Sandbox.defaults = Sandbox.defaults, settings
    try:
        yield
    finally:
        Sandbox.defaults = before
        remove_abandoned()  # by plugins that were ended in the middle of an episode


def with_sandbox(source: Source, is_needed: bool = False) -> Source:
    """The source, with our defaults. Its process tries them if it needs Python there, or if a key is set."""
    settings = Sandbox.defaults
    if settings.is_remote:  # here, since a process that replaces another must start during an outage too
        working_backend(settings)
    return replace(source, load=partial(_load, source.load, settings, is_needed))


def _load(load: Callable[[], Plugin], settings: SandboxSettings, is_needed: bool) -> Plugin:
    Sandbox.defaults = settings
    if is_needed:
        require_program("python3")
    elif not settings.is_remote and settings != SandboxSettings():
        working_backend(settings)
    return load()
