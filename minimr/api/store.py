"""The block store as users see it. It lies above the engine, since it samples a file by running a job."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO

from msgspec import Meta

from minimr.config.checking import argument
from minimr.config.project import Project
from minimr.config.typed import Path, takes
from minimr.errors import InvalidJob, MinimrError
from minimr.io.fs.durable import sync
from minimr.io.fs.permissions import mode_of, readers_of
from minimr.io.read.layout import ReadOptions
from minimr.store import arguments, maintenance, statistics
from minimr.store.arguments import PutKeys
from minimr.store.blocks import Original, cut, stamp_of
from minimr.store.description import description_of, layout_to_store
from minimr.store.layout import StoreLayout, default_folder, explained, slug_of, write_whole
from minimr.store.manifest import DEFAULT_PARTS, Block, Manifest, Sampling
from minimr.store.placement import BUNDLED, Score, Spread, missing_placement, place, score
from minimr.store.reading import StoredFile, copies_of, each_file, names, no_such_file, open_file
from minimr.store.sampling import BlockSampler, summarise
from minimr.store.writing import Change, writers_turn

if TYPE_CHECKING:
    from typing_extensions import Unpack

_DEFAULT_GROUPS = 16
_DEFAULT_SAMPLE = 0.15


class Store:
    """Files kept as blocks on several nodes. The folder is made when the first file or node is added."""

    def __init__(self, path: Path | None = None) -> None:
        folder = arguments.path_of(default_folder() if path is None else path, "A store's folder")
        self._layout = StoreLayout(folder)
        self.path = self._layout.folder

    def __fspath__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        return f"minimr.Store({self.path!r})"

    @takes(PutKeys)
    def put(self, file: Path, name: str, **keys: "Unpack[PutKeys]") -> dict[str, Any]:
        """Stores `file` as `name`, and returns its `stat`. The `keys` include a source's, such as `types`."""
        path, options = arguments.path_of(file, "The file to store"), arguments.put_options(keys)
        spread = Spread(options.nodes, options.replicas, options.capacities and options.capacities.weights)
        with explained(f"store {name!r}"), _own_modules(options.key, options.placement):
            self._refuse_taken(name, options.overwrite)
            if spread.replicas > (wanted := spread.wanted(self._layout)):
                raise InvalidJob(f"{spread.replicas} replicas need as many nodes, and `nodes` is {wanted}.")
            weights, chosen = spread.weights(self._layout), arguments.first_placement(options)
            original, blocks, sampling = _cut_and_sampled(path, options)
            manifest = Manifest(
                name=name,
                version=os.urandom(8).hex(),
                size=sum(block.size for block in blocks),
                block_size=options.block_size.bytes,
                node_count=0,
                replicas=spread.replicas,
                placement=chosen.name,
                placement_options=chosen.options,
                seed=options.seed,
                source=description_of(original.layout),
                sampling=sampling,
                blocks=blocks,
            )
            positions = place(chosen.plugin, manifest.contents, weights)
            with writers_turn(self._layout):
                self._refuse_taken(name, options.overwrite)
                # Sampling and placing can take long, and so were done before this turn. Nodes may have changed.
                if (now := spread.weights(self._layout)) != weights:
                    positions = place(chosen.plugin, manifest.contents, now)
                spread.assign(self._layout, manifest, len(now), positions)
                return self._write(original, manifest)

    def _refuse_taken(self, name: str, overwrite: bool) -> None:
        if os.path.exists(self._layout.manifest(slug_of(name))) and not overwrite:
            raise InvalidJob(f"The store has a file {name!r} already. To replace it, set `overwrite`.")

    def _write(self, original: Original, manifest: Manifest) -> dict[str, Any]:
        folders, change = self._layout.folders(), Change(self._layout, manifest.name, original.path)
        for number in range(len(manifest.blocks)):
            data, copies = original.read(number), copies_of(manifest, number, folders)
            for folder in copies.nodes:
                change.write_block(copies.on(folder), data)
        change.commit(manifest)
        return self.stat(manifest.name)

    def get(self, name: str, file: Path | BinaryIO) -> None:
        """Writes the bytes that were put. A path is replaced whole, or on any error left as it was."""
        with explained(f"get {name!r}"), open_file(self._layout, name) as stored:
            self._hand_out(name, stored.contents(), file)

    def draw(self, name: str, file: Path | BinaryIO) -> None:
        """Writes an HTML page with the histograms of the whole file, its nodes and its blocks."""
        with explained(f"draw {name!r}"):
            self._hand_out(name, [statistics.page(self.stat(name)).encode()], file)

    def _hand_out(self, name: str, pieces: Iterable[bytes], file: Path | BinaryIO) -> None:
        """A new file is no more readable than the stored one's manifest, or than the file that it replaces."""
        if hasattr(file, "writelines"):
            file.writelines(pieces)
            return
        given = arguments.path_of(file, "The file to write")
        path = os.path.realpath(given)
        for own in map(os.path.realpath, (self.path, *self._layout.nodes().values())):
            if os.path.commonpath([own, path]) == own:
                raise InvalidJob(f"{given} lies inside the store. Choose another place.")
        folder = os.path.dirname(path)
        if os.path.isdir(path) or not os.path.isdir(folder):
            raise InvalidJob(f"{given} cannot be written: name a file, in a folder that exists.")
        if os.path.exists(given) and not os.path.isfile(given):
            with open(given, "wb") as pipe:
                pipe.writelines(pieces)
        else:
            allowed = readers_of([self._layout.manifest(slug_of(name))], folder) & mode_of(path)
            write_whole(path, pieces, os.path.join(folder, f".minimr-{os.urandom(8).hex()}"), allowed)
            sync(folder)

    def ls(self) -> list[dict[str, Any]]:
        """An outline of each file, by name. One whose manifest cannot be read has only `name` and `error`."""
        with explained("list the store"):
            return sorted(statistics.listing(self._layout), key=lambda file: str(file["name"]))

    def stat(self, name: str) -> dict[str, Any]:
        """What `minimr store stat --json` prints."""
        with explained(f"read {name!r}"), open_file(self._layout, name) as stored:
            return statistics.statistics(self._layout, stored.manifest)

    def balance(
        self, name: str | None = None, *, placement: Any = None, seed: int | None = None
    ) -> dict[str, Any]:
        """Spreads a file's blocks over all healthy nodes, by its own placement or this one. With no name, every file's.

        Gives `fd` and `deviation` `before` and `after`, and how many of the `blocks` `moved`, summed over the files.
        """
        before = after = Score(0.0, 0.0)
        moved = blocks = 0
        with explained("balance the store" if name is None else f"balance {name!r}"), _own_modules(placement):
            seed = None if seed is None else argument("balance", "`seed`", seed, arguments.Seed)
            given = None if placement is None else arguments.placement_of(placement, seed or 0)
            self._require(name)
            for own in names(self._layout, strictly=True) if name is None else [name]:
                # A turn for each file, whose end frees the space of the blocks that have moved.
                with writers_turn(self._layout), open_file(self._layout, own) as stored:
                    old = stored.manifest
                    with _own_modules(None if given else old.placement):
                        chosen = given or arguments.own_placement(old, seed)
                        new = maintenance.balance(self._layout, stored, chosen, seed or 0)
                before, after = _plus(before, old), _plus(after, new)
                moved += sum(one.nodes != other.nodes for one, other in zip(old.blocks, new.blocks))
                blocks += len(old.blocks)
        return {"before": before._asdict(), "after": after._asdict(), "moved": moved, "blocks": blocks}

    @contextmanager
    def _moving_blocks(self) -> Iterator[None]:
        """A turn in which blocks go to any node with room. Each file that a plugin placed then goes back to it.

        Their safety comes first, and so must not depend on a plugin that may be missing or may fail.
        """
        with writers_turn(self._layout):
            before = self._homes_by_plugins()
            yield
            moved = [name for name, homes in self._homes_by_plugins().items() if homes != before.get(name)]
        for name in moved:
            try:
                with open_file(self._layout, name) as stored, _own_modules(stored.manifest.placement):
                    if arguments.own_placement(stored.manifest, None) is None:
                        raise missing_placement(stored.manifest)
                self.balance(name)
            except MinimrError as error:
                warnings.warn(f"Blocks of {name!r} were moved without their plugin. {error}", stacklevel=4)

    def _homes_by_plugins(self) -> dict[str, list[int]]:
        manifests = (file.manifest for _, file in each_file(self._layout) if isinstance(file, StoredFile))
        return {own.name: own.homes for own in manifests if own.placement not in BUNDLED}

    def check(self, repair: bool = False) -> list[maintenance.Fault]:
        """Verifies every replica, and lists those that are bad or lacking. With `repair`, restores what it can."""
        with explained("check the store"):
            self._require(None)
            with self._moving_blocks() if repair else nullcontext():
                return list(maintenance.check(self._layout, repair))

    def rm(self, name: str) -> None:
        with explained(f"remove {name!r}"):
            self._require(name)
            with writers_turn(self._layout):
                self._require(name)
                Change(self._layout, name).remove()

    def _require(self, name: str | None) -> None:
        """Refuses a file, or with None a store, that is not there, before a turn would make its folder."""
        if name is None and not self._layout.nodes():
            raise InvalidJob(f"There is no store in {self.path}.")
        if name is not None and not os.path.exists(self._layout.manifest(slug_of(name))):
            raise no_such_file(self._layout, name)

    def nodes(self, add: Path | Sequence[Path] = (), remove: int | Sequence[int] = ()) -> list[str]:
        """The nodes' folders.

        First makes a new node in each folder of `add`, such as a disk's mount point. Then removes the nodes with
        the numbers in `remove`: their blocks move to the others, and those of a node that is gone are given up.
        """
        given = [add] if isinstance(add, (str, os.PathLike)) else add
        places = [arguments.path_of(place, "A node's place") for place in given]
        numbers = list(remove) if isinstance(remove, Iterable) and not isinstance(remove, str) else [remove]
        with explained("change the nodes" if places or numbers else "list the nodes"):
            if numbers:
                self._require(None)
            node = Annotated[int, Meta(ge=0, le=len(self._layout.folders()) - 1)]
            leaving = [argument("remove", "a node", number, node) for number in numbers]
            if places:
                with writers_turn(self._layout):
                    self._layout.add_nodes(places)
            if leaving:
                with self._moving_blocks():
                    maintenance.remove_nodes(self._layout, set(leaving))
            return list(self._layout.nodes().values())

    def health(self) -> list[dict[str, Any]]:
        """For each node: its number as `node`, its `folder`, and the `trouble` that keeps it from taking blocks."""
        with explained("list the nodes"):
            return [
                {"node": node, "folder": folder, "trouble": self._layout.trouble_with(folder)}
                for node, folder in self._layout.nodes().items()
            ]


def _plus(total: Score, manifest: Manifest) -> Score:
    own = score(manifest.histograms, manifest.homes)
    return Score(total.fd + own.fd, total.deviation + own.deviation)


def _own_modules(*references: Any) -> AbstractContextManager[None]:
    """Lets `module:name` mean a module in the current folder."""
    names = (value.get("name") if isinstance(value, dict) else value for value in references)
    return Project(os.getcwd() if any(isinstance(name, str) and ":" in name for name in names) else None)


def _cut_and_sampled(
    path: str, options: arguments.PutOptions
) -> tuple[Original, list[Block], Sampling | None]:
    """The blocks are on no nodes yet."""
    stamp, layout = stamp_of(path), layout_to_store(path, ReadOptions.of(options))
    key = None if options.key is None else arguments.key_of(options.key, layout)
    original = cut(path, stamp, layout, options.block_size.bytes)
    blocks = [Block(*extent, nodes=[], histogram=[]) for extent in original.extents]
    if key is None:
        return original, blocks, None
    grouping, fraction = options.bins or options.groups or _DEFAULT_GROUPS, options.sample or _DEFAULT_SAMPLE
    sampler = BlockSampler(original, key, grouping, fraction, options.parts or DEFAULT_PARTS, options.seed)
    return original, blocks, summarise(sampler, _samples(sampler, options.workers), blocks)


def _samples(sampler: BlockSampler, workers: int | None) -> Iterable[Any]:
    from minimr.api.engine import run
    from minimr.api.job import Job
    from minimr.api.sources import records
    from minimr.util.machine import usable_cores

    blocks = len(sampler.original.extents)
    if workers is None:
        workers = min(usable_cores(), blocks) if blocks > 1 else 0
    job = Job(name="sample", input=records(range(blocks)), map=sampler.__call__)
    return run(job, workers=workers, split_size=1, progress=False)
