"""Finding a source's files or stored files."""

from minimr.config.spec import Settings, SourceOptions
from minimr.errors import InvalidJob
from minimr.io.fs.remote import shown
from minimr.io.read.layout import ReadOptions
from minimr.ops.read import Splittable
from minimr.ops.read_files import FileInput

_STORE_PREFIX = "store:"


def open_source(source: SourceOptions, folder: str, settings: Settings) -> Splittable:
    patterns, limit = source.path.patterns, settings.max_record_size
    options = ReadOptions.of(source, limit and limit.bytes)
    stored = [path.removeprefix(_STORE_PREFIX) for path in patterns if path.startswith(_STORE_PREFIX)]
    if not stored and source.block_sample:
        raise InvalidJob("`block_sample` is for stored files, such as store:NAME. For others, use `sample`.")
    if not stored:
        return FileInput(source, folder, settings, options)
    if len(stored) < len(patterns):
        raise InvalidJob(
            f"A source has stored files or plain ones, not both: {', '.join(map(shown, patterns))}."
        )
    from minimr.ops.read_store import StoredInput, store_folder

    return StoredInput(stored, store_folder(settings.store, folder), options, source.block_sample)
