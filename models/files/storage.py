"""Folders on a disk or in object storage. An fsspec URL gives a path that has pathlib's methods."""

import glob
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from filelock import FileLock, Timeout

from models.errors import UserError

WHOLE_MODEL = "config.json"  # uploaded last, so that half a model never loads
_URL = re.compile(r"([a-zA-Z][\w+]+)://")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_CLIENTS = ("botocore", "aiobotocore", "aiohttp", "s3fs", "gcsfs", "google", "azure", "fsspec")
_COPIED_AT_ONCE = 2**24
_OTHERS_DOWNLOAD_S = 7200


def is_url(text: object) -> bool:
    return bool(_URL.match(str(text))) and not str(text).startswith("file://")


def is_remote(path: Path) -> bool:
    return not isinstance(path, Path)


def path_of(text: str | Path, key: str) -> Path:
    """The absolute path, or the URL, that the user gave for `key`."""
    if not is_url(text):
        return Path(str(text).removeprefix("file://")).expanduser().resolve()
    import fsspec
    from upath import UPath

    protocol = str(text).partition("://")[0]
    try:
        fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        extra = _EXTRAS.get(protocol)
        cure = f"install the extra {extra}; in a clone, pip install '.[{extra}]'" if extra else error
        raise UserError(f"{key}: cannot open {protocol}:// URLs: {cure}") from None
    # Some stores, such as R2, take a multipart upload only if its parts are equal.
    options: dict[str, Any] = {"fixed_upload_size": True} if _EXTRAS.get(protocol) == "s3" else {}
    # Other processes write there too, so no listing may be remembered.
    return cast(Path, UPath(str(text).rstrip("/"), use_listings_cache=False, **options))


@contextmanager
def client_errors_as_os_errors() -> Iterator[None]:
    """Each storage's client has errors of its own, for what on a disk is an `OSError`."""
    try:
        yield
    except Exception as error:
        if type(error).__module__.partition(".")[0] not in _CLIENTS:
            raise
        raise OSError(f"object storage: {error}") from error


def private_cache() -> Path:
    """A folder on this machine's own disk that only this user can write to."""
    root = Path(tempfile.gettempdir(), f"rlhf-cache-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    if root.lstat().st_uid != os.getuid():  # compiled kernels are kept there
        raise UserError(f"{root} belongs to another user. Remove it, or set TMPDIR")
    return root


def cache_for(kind: str, name: object) -> Path:
    """A place in the private cache that belongs to this name, such as a URL."""
    (folder := private_cache() / kind).mkdir(exist_ok=True)
    return folder / hashlib.sha256(os.fsencode(str(name))).hexdigest()[:32]


def fetch(url: str, key: str, patterns: Sequence[str] = ("**",)) -> Path:
    """A local copy of the file, folder or glob at a URL. Unchanged files are not downloaded again.

    Of a folder, only the files whose relative names match one of `patterns` are copied.
    """
    from fsspec.utils import glob_translate

    remote: Any = path_of(url, key)
    cache = cache_for("downloads", (url, *patterns))
    wanted = re.compile("|".join(map(glob_translate, patterns)))
    try:
        with client_errors_as_os_errors(), FileLock(f"{cache}.lock", timeout=_OTHERS_DOWNLOAD_S):
            end, found = _listing(remote)
            if not found:
                raise FileNotFoundError("there is no such file")
            found = {name: each for name, each in found.items() if is_inside(name) and wanted.match(name)}
            record = cache.with_suffix(".json")
            have = json.loads(record.read_bytes()) if record.exists() else {}
            record.unlink(missing_ok=True)  # a download that is killed leaves no claim
            for name, path in files_in(cache).items():
                if name not in found or not found[name][1] or have.get(name) != found[name][1]:
                    path.unlink()
            for name, (source, _) in found.items():
                if not (cache / name).exists():
                    make_folder((cache / name).parent)
                    remote.fs.get_file(source, str(cache / name))
            record.write_text(json.dumps({name: version for name, (_, version) in found.items()}))
    except (OSError, Timeout) as error:
        raise UserError(f"{key}: cannot read {url}: {error}") from None
    return cache / end


def _listing(remote: Any) -> tuple[str, dict[str, tuple[str, str]]]:
    """The URL's end, and the files that it names: each one's path and version, by its name in the copy."""
    if remote.protocol in ("http", "https"):  # one file, of no known version
        name = remote.path.partition("?")[0].rpartition("/")[2]
        return name, {name: (remote.path, "")}
    parts = remote.path.rstrip("/").split("/")
    plain = next((index for index, part in enumerate(parts) if glob.has_magic(part)), len(parts))
    is_glob = plain < len(parts)
    entries = (remote.fs.glob if is_glob else remote.fs.find)(remote.path, detail=True)
    files = {path: repr(sorted(each.items())) for path, each in entries.items() if each["type"] == "file"}
    if remote.path in files:
        plain = len(parts) - 1
    by_name = {"/".join(path.split("/")[plain:]): (path, version) for path, version in files.items()}
    return "/".join(parts[plain:]), by_name


def files_in(folder: Path) -> dict[str, Path]:
    """All files below the folder, by their relative names."""
    if not is_remote(folder):
        return {str(path.relative_to(folder)): path for path in sorted(folder.rglob("*")) if path.is_file()}
    root = folder.path.rstrip("/")  # type: ignore[attr-defined]
    names = (name.removeprefix(root).lstrip("/") for name in folder.fs.find(root))  # type: ignore[attr-defined]
    return {name: folder / name for name in sorted(names) if is_inside(name)}


def is_inside(name: str) -> bool:
    """Whether a name from a listing or a manifest stays below the folder that it is joined to."""
    return bool(name) and not name.startswith("/") and not name.endswith("/") and ".." not in name.split("/")


def copy_file(source: Path, target: Path) -> None:
    make_folder(target.parent)
    with source.open("rb") as reading, target.open("wb") as file:
        shutil.copyfileobj(reading, file, _COPIED_AT_ONCE)


def write_files(folder: Path, contents: Mapping[str, bytes]) -> None:
    for name, content in contents.items():
        make_folder((folder / name).parent)
        (folder / name).write_bytes(content)


def make_folder(folder: Path) -> None:
    """Object storage has no folders, and its `mkdir` would make a bucket."""
    if not is_remote(folder) or folder.protocol not in _EXTRAS:  # type: ignore[attr-defined]
        folder.mkdir(parents=True, exist_ok=True)


def delete(folder: Path, first: str) -> None:
    """Delete a remote folder, beginning with the file that marks it as whole."""
    for _, path in sorted(files_in(folder).items(), key=lambda each: each[0] != first):
        path.unlink(missing_ok=True)


def move(folder: Path, target: Path, mark: str) -> None:
    """Move a remote folder, whose file `mark` says that it is whole.

    s3fs 2026.9 can do that too, but takes the subfolders for objects, and fails on them.
    """
    for name, path in sorted(files_in(folder).items(), key=lambda each: each[0] == mark):
        make_folder((target / name).parent)
        folder.fs.cp_file(path.path, (target / name).path)  # type: ignore[attr-defined]
    delete(folder, first=mark)


@contextmanager
def uploading(target: Path) -> Iterator[Path]:
    """A local folder for a model, which replaces the remote `target` once the block has ended well."""
    with tempfile.TemporaryDirectory(prefix="rlhf-upload") as folder:
        yield Path(folder)
        upload(Path(folder), target)


@client_errors_as_os_errors()
def upload(model: Path, target: Path) -> None:
    """Replace the remote `target` with a local model's folder."""
    delete(target, first=WHOLE_MODEL)
    for name, path in sorted(files_in(model).items(), key=lambda each: each[0] == WHOLE_MODEL):
        copy_file(path, target / name)
