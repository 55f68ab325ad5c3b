"""What a file's name says about its format and compression."""

import os

FORMATS = ("tsv", "csv", "tbl", "jsonl", "text", "parquet")
_FORMAT_BY_EXTENSION = {name: name for name in FORMATS if name != "text"} | {"txt": "text", "ndjson": "jsonl"}
_MODULE_BY_EXTENSION = {"gz": "gzip", "bz2": "bz2", "xz": "lzma"}


def _extension(path: str) -> str:
    return os.path.splitext(path)[1][1:].lower()


def compression_of(path: str) -> str | None:
    """The name of the standard library's module that unpacks the file."""
    return _MODULE_BY_EXTENSION.get(_extension(path))


def format_of_file(path: str) -> str | None:
    """The format that a path's extension names. An output with such a path is one file."""
    return _FORMAT_BY_EXTENSION.get(_extension(os.path.splitext(path)[0] if compression_of(path) else path))


def extension_of(format: str) -> str:
    return "txt" if format == "text" else format
