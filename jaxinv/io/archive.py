"""The container format of every file: a NumPy `.npz` of plain arrays, with a JSON header."""

import contextlib
import glob
import json
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

FORMAT_VERSION = 1

type PathLike = str | os.PathLike[str]


def write_archive(path: PathLike, file_format: str, content: Any, arrays: dict[str, Any]) -> None:
    """Replace the file at `path` atomically, so that an interruption leaves the old file or the new one."""
    path = Path(path)
    header = np.frombuffer(
        json.dumps({"format": file_format, "version": FORMAT_VERSION, "content": content}).encode(), np.uint8
    )
    while not _replace_file(path, {"header": header} | arrays):
        pass
    # Delete the temporary files of killed processes. A running writer whose file is deleted retries.
    for stale_path in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}"):
        with contextlib.suppress(OSError):
            stale_path.unlink()


def _replace_file(path: Path, arrays: dict[str, Any]) -> bool:
    """Write a temporary file and rename it to `path`. Return False if another writer deleted it first."""
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with temporary_path.open("xb") as file:
            np.savez(file, allow_pickle=False, **arrays)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            temporary_path.replace(path)
            return True
        return False
    finally:
        temporary_path.unlink(missing_ok=True)


def read_archive(path: PathLike, file_format: str) -> tuple[Any, dict[str, np.ndarray]]:
    """Return the `content` and the `arrays` that were passed to `write_archive`."""
    with open(path, "rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            header = json.loads(arrays.pop("header").tobytes())
            actual_format, version, content = header["format"], int(header["version"]), header["content"]
        except (zipfile.BadZipFile, EOFError, KeyError, OSError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is truncated, damaged or not a jaxinv file: {error}") from error
    if actual_format != file_format:
        raise ValueError(f"{path} has the format {actual_format!r}, not {file_format!r}.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, but this jaxinv reads up to {FORMAT_VERSION}. Upgrade it."
        )
    return content, arrays
