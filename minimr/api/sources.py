"""Where a chain starts: files, stored files or Python objects."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, overload

from minimr.api.dataset import Dataset, Row, dataset_of
from minimr.config import typed
from minimr.config.checking import checked
from minimr.config.document import Document
from minimr.config.job import STEP_PREFIX
from minimr.config.spec import SETTINGS, Settings, SourceOptions
from minimr.config.typed import takes
from minimr.errors import InvalidJob, brief
from minimr.io.fs.remote import shown
from minimr.io.read.layout import ReadOptions
from minimr.ops.given import Given
from minimr.ops.read import Read, Splittable
from minimr.ops.read_files import FileInput
from minimr.plan.settings import PlanStep

if TYPE_CHECKING:
    from typing_extensions import Unpack

U = TypeVar("U")
_STORE_PREFIX = "store:"


@takes(typed.ReadKeys)
def read(path: typed.Paths, **keys: Unpack[typed.ReadKeys]) -> Dataset[Any]:
    """The records of a file, glob or folder, or of a list of those. `keys` are a source's, such as `types`."""
    if setting := next((key for key in keys if key in SETTINGS), None):
        raise InvalidJob(f"`{setting}` is a setting. Pass it to the action, as in .collect({setting}=...).")
    source = checked({**keys, "path": path}, SourceOptions, Document({}))
    if source.path.records is not None or any(p.startswith(STEP_PREFIX) for p in source.path.patterns):
        raise InvalidJob(f"`read` takes the paths of files, not {brief(path, 80)}.")
    return narrowed(Dataset(Read(source, None, open_source)), source, None)


@overload
def records(iterable: typed.TableLike | Mapping[str, Any]) -> Dataset[Row]: ...
@overload
def records(iterable: Iterable[U]) -> Dataset[U]: ...
def records(iterable: Any) -> Dataset[Any]:
    """Python objects, which need not all fit in memory. A table or a dict of columns gives its rows as dicts."""
    if isinstance(iterable, typed.HasRecords):
        return dataset_of("records", iterable)
    if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
        raise InvalidJob(f"`records` takes an iterable, not a value of type {type(iterable).__name__}.")
    return Dataset(Given(iterable))


def narrowed(data: Dataset[Any], source: SourceOptions, step: PlanStep | None) -> Dataset[Any]:
    """After the source's `where`, `sample` and `select`, which belong to the `step` if there is one."""
    if source.where:
        data = data._in_step(step or PlanStep("where")).filter(source.where.call)
    if source.sample is not None:
        # Where it needs a shuffle, that must not be taken for the step's own.
        data = data._in_step(step and PlanStep(f"{step.name} (sample)")).sample(source.sample)
    data = data._in_step(step)
    return data.select(*source.select) if source.select else data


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
