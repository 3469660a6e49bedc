"""Resolution of locations (paths, directories, globs and object-store URIs) to files."""

import hashlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

import pyarrow as pa
from pyarrow import fs

from localecb.errors import InputError

FileFormat = Literal["delimited", "parquet", "json"]
UNFINISHED_MARKER = "_unfinished"
"""The name of a file that exists in an object-store directory while its files are replaced."""

_FORMAT_BY_EXTENSION: dict[str, FileFormat] = {
    ".csv": "delimited",
    ".tsv": "delimited",
    ".txt": "delimited",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".dsjson": "json",
}
_COMPRESSION_BY_EXTENSION = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_UNSUPPORTED_EXTENSIONS = {".xlsx", ".xls", ".ods", ".zip", ".xz", ".tar", ".7z", ".pdf"}


@dataclass(frozen=True)
class StoragePath:
    """A file or directory on a local disk or in an object store. It need not exist."""

    filesystem: fs.FileSystem
    path: str

    @property
    def name(self) -> str:
        """The last component of the path."""
        return PurePosixPath(self.path).name

    @property
    def format(self) -> FileFormat:
        """The format that the extension indicates; `delimited` for an unknown extension."""
        return _FORMAT_BY_EXTENSION.get(_get_extension(self.path), "delimited")

    @property
    def compression(self) -> str | None:
        """The Arrow codec that the extension indicates, if any."""
        return _COMPRESSION_BY_EXTENSION.get(PurePosixPath(self.path).suffix.lower())

    @property
    def is_local(self) -> bool:
        """Whether the path is on the local file system."""
        return isinstance(self.filesystem, fs.LocalFileSystem)

    def get_sibling(self, name: str) -> StoragePath:
        """Return the path `name` relative to this path's parent directory."""
        return StoragePath(self.filesystem, str(PurePosixPath(self.path).parent / name))

    def get_child(self, name: str) -> StoragePath:
        """Return the path `name` relative to this directory."""
        return StoragePath(self.filesystem, str(PurePosixPath(self.path) / name))

    def get_info(self) -> fs.FileInfo:
        """Return the type, size and modification time."""
        return self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        """Return whether there is a file or directory at this path."""
        return self.get_info().type != fs.FileType.NotFound

    def open(self) -> pa.NativeFile:
        """Open the file as a binary input stream, decompressed according to its extension."""
        return self.filesystem.open_input_stream(self.path, self.compression)

    def read_bytes(self) -> bytes:
        """Return the file's content, without decompression."""
        with self.filesystem.open_input_stream(self.path, None) as stream:
            return stream.read()

    def write_bytes(self, content: bytes) -> None:
        """Overwrite the file with `content`, without compression."""
        with self.filesystem.open_output_stream(self.path, None) as stream:
            stream.write(content)

    def copy_to(self, target: StoragePath) -> None:
        """Copy this file, or this directory's files, to `target`."""
        fs.copy_files(
            self.path,
            target.path,
            source_filesystem=self.filesystem,
            destination_filesystem=target.filesystem,
        )


def parse_location(location: str | Path) -> StoragePath:
    """Convert a local path or a URI, which need not exist. An invalid URI raises `InputError`."""
    location = str(location)
    if "://" not in location:
        return StoragePath(fs.LocalFileSystem(), str(Path(location).expanduser().absolute()))
    try:
        return StoragePath(*fs.FileSystem.from_uri(location))
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot open {location}: {error}", "log") from None


def join_location(directory: str, name: str) -> str:
    """Append `name` to the path or URI `directory`, keeping a URI's query string at the end."""
    path, separator, query = directory.partition("?") if "://" in directory else (directory, "", "")
    return f"{path.rstrip('/')}/{name}{separator}{query}"


def get_absolute_location(location: str | Path) -> str:
    """Return a local path as an absolute path, and a URI unchanged."""
    return str(location) if "://" in str(location) else parse_location(location).path


def find_files(location: str | Path) -> list[StoragePath]:
    """Return the log files at `location`, sorted by path.

    `location` is a file, a glob or a directory. A directory is searched recursively for files
    with a supported extension. Raises `InputError` if there are none, or if the directory is
    partly written.
    """
    root = parse_location(location)
    file_type = root.get_info().type
    if file_type == fs.FileType.File:
        if (extension := _get_extension(root.path)) in _UNSUPPORTED_EXTENSIONS:
            raise InputError(
                f"{root.name}: {extension} files are not supported; "
                "save it as CSV, Parquet or JSON Lines first",
                "log",
            )
        return [root]
    if root.get_child(UNFINISHED_MARKER).exists():
        raise InputError(f"{location} is being written, or its job was interrupted", "log")
    parts = PurePosixPath(root.path).parts
    wildcard_indices = [index for index, part in enumerate(parts) if set(part) & set("*?[")]
    is_glob = file_type == fs.FileType.NotFound and bool(wildcard_indices)
    directory = str(PurePosixPath(*parts[: wildcard_indices[0]])) if is_glob else root.path
    selector = fs.FileSelector(directory, allow_not_found=True, recursive=True)
    paths = [
        PurePosixPath(info.path) for info in root.filesystem.get_file_info(selector) if info.is_file
    ]
    if is_glob:
        paths = [path for path in paths if path.match(root.path)]
    else:
        paths = [path for path in paths if _is_data_file(path.relative_to(directory))]
    if not paths:
        reason = "no log files in" if file_type == fs.FileType.Directory else "no such file:"
        raise InputError(f"{reason} {location}", "log")
    return [StoragePath(root.filesystem, str(path)) for path in sorted(paths)]


def compute_digest(sources: list[StoragePath]) -> str:
    """Return the first 16 hex digits of a SHA-256 hash over the contents of `sources`."""
    hasher = hashlib.sha256()
    for source in sources:
        with source.filesystem.open_input_stream(source.path, None) as stream:
            while chunk := stream.read(2**22):
                hasher.update(chunk)
        hasher.update(b"\0")
    return hasher.hexdigest()[:16]


def _get_extension(path: str) -> str:
    """Return the lowercase extension before any compression suffix: `.csv` for `log.CSV.gz`."""
    name = PurePosixPath(path.lower())
    return (name.with_suffix("") if name.suffix in _COMPRESSION_BY_EXTENSION else name).suffix


def _is_data_file(relative_path: PurePosixPath) -> bool:
    is_hidden = any(part.startswith((".", "_")) for part in relative_path.parts)
    return not is_hidden and _get_extension(relative_path.name) in _FORMAT_BY_EXTENSION
