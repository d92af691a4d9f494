"""Models on the Hugging Face hub, named `owner/name` or `owner/name@revision`."""

import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from models.errors import UserError
from models.files import storage

_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?")
_AT_ONCE = 8  # files

# The commit of each model that this process has opened, by the name that the user gave it. A branch may
# move at any time, so it is asked for only once. A resumed run enters the commits that it began with.
COMMITS: dict[str, str] = {}


def is_hub_id(path: str) -> bool:
    """`runs/mistyped` has the shape of a hub id, but is none where `runs` exists."""
    return bool(_ID.fullmatch(path)) and not Path(Path(path).parts[0]).exists()


def repository(name: str) -> str:
    return name.partition("@")[0]


def list_files(name: str, key: str) -> list[str]:
    """The names of the model's files, or where the hub cannot be reached, of those in the cache."""
    import httpx
    from huggingface_hub import HfApi, errors

    with _reporting(name, key):
        if name not in COMMITS:
            COMMITS[name] = _commit_of(name)
        try:
            # Not `snapshot_download`, which asks a route that mirrors often lack, even with a full cache.
            listed = HfApi().model_info(repository(name), revision=COMMITS[name]).siblings
        except (httpx.TransportError, errors.HfHubHTTPError, errors.OfflineModeIsEnabled):
            if not (cached := storage.files_in(snapshot(name, COMMITS[name]))):
                raise
            return list(cached)
        return [each.rfilename for each in listed or () if storage.is_inside(each.rfilename)]


def _commit_of(name: str) -> str:
    """The hub's answer, or the cache's where the hub is down, limits the rate or wants a token."""
    from huggingface_hub import HfApi, errors

    resolve = partial(HfApi().resolve_revision, repository(name), revision=name.partition("@")[2] or None)
    try:
        return resolve().resolved
    except errors.RevisionNotFoundError:
        raise
    except errors.HfHubHTTPError as refusal:
        try:
            return resolve(local_files_only=True).resolved
        except errors.RevisionResolutionError:
            raise refusal from None


def snapshot(name: str, commit: str) -> Path:
    """The folder of this commit in this machine's cache."""
    from huggingface_hub import constants

    folder = f"models--{repository(name).replace('/', '--')}"
    return Path(constants.HF_HUB_CACHE, folder, "snapshots", commit).expanduser().resolve()


def is_snapshot(folder: Path, name: str) -> bool:
    """Whether the name stands for this folder as a hub id, and not as a path."""
    return bool(_ID.fullmatch(name)) and folder.parts[-3:] == snapshot(name, folder.name).parts[-3:]


def complete(folder: Path, name: str, key: str, files: Iterable[str]) -> None:
    """Download those of these files that a snapshot's folder lacks. A file appears there only when whole."""
    from huggingface_hub import hf_hub_download

    def download(file: str) -> str:
        return hf_hub_download(repository(name), file, revision=folder.name, cache_dir=folder.parents[2])

    with _reporting(name, key), ThreadPoolExecutor(_AT_ONCE) as threads:
        list(threads.map(download, [file for file in files if not (folder / file).exists()]))


@contextmanager
def _reporting(name: str, key: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = " ".join(str(error).split())[:1000]  # the first line has only the status
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            reason += (
                " If the model is gated or private, ask for access on its page, and set HF_TOKEN to a "
                "token of that account."
            )
        raise UserError(f"{key}: {name} is no folder, and the hub did not supply it: {reason}") from error
