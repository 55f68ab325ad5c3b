"""Digests of the user's modules that a task's worker had loaded, and of the classes that it had unpickled.

A fingerprint has what a function refers to in the master. This adds what only running it shows: a module that it
imports by a computed name, the class of a record, what an import does on the side, and a file that was edited after
the master had imported it.
"""

import ast
import os
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from hashlib import blake2b
from importlib.machinery import PathFinder
from typing import NamedTuple

from minimr.config.project import is_local_file
from minimr.resume.fingerprint import Fingerprint, Fingerprints, Imports, NoFingerprint

# Calls that only make a value, so that a definition which nothing uses may have them.
_PURE_CALLS = frozenset({"cache", "compile", "dataclass", "frozenset", "lru_cache", "per_worker", "set"})
# Where there are more modules than this, parsing them all would take seconds, so only the short ones are parsed.
_MOST_PARSED, _SHORT_MODULE = 100, 1000


class Loaded(NamedTuple):
    """`modules` has each one's name and file, and whether all of it counts or only what the task refers to."""

    modules: tuple[tuple[str, str, bool], ...]
    definitions: tuple[tuple[str, str], ...]  # Of each class or function, its module and name.


class _Statement(NamedTuple):
    text: str  # Without comments and positions.
    # Each as (whether another module may define it, name).
    mentions: frozenset[tuple[bool, str]]


class _ModuleSource:
    """A module's statements: those that do nothing but define a name, and all the `others`."""

    def __init__(self, data: bytes, path: str) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._tree = ast.parse(data, path)
            self.code = compile(self._tree, path, "exec", dont_inherit=True)

    @cached_property
    def text(self) -> str:
        return ast.dump(self._tree)

    @cached_property
    def imports(self) -> list[tuple[int, str]]:
        """The level and name of each module that it may import as it is loaded."""
        found = []
        for node in self._tree.body:
            if isinstance(node, ast.Import):
                found += [(0, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                found += [(node.level, node.module or alias.name) for alias in node.names]
        return sorted(set(found))

    @cached_property
    def statements(self) -> dict[str | None, list[_Statement]]:
        """By the name that they define. Those that may do more than that are under None."""
        imported = {_bound(node) for node in ast.walk(self._tree) if isinstance(node, ast.alias)}
        found = defaultdict(list)
        for node in self._tree.body:
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                origin = getattr(node, "module", None)
                for alias in node.names:
                    statement = _Statement(f"{origin} {ast.dump(alias)}", frozenset({(True, alias.name)}))
                    found[None if alias.name == "*" else _bound(alias)].append(statement)
            elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"):
                statement = _Statement(ast.dump(node), frozenset(_mentions(node, imported)))
                for name in _only_defined(node) or [None]:
                    found[name].append(statement)
        return dict(found)


_parsed = lru_cache(2 * _MOST_PARSED)(_ModuleSource)


def _bound(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _mentions(statement: ast.AST, imported: Collection[str]) -> Iterator[tuple[bool, str]]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Name):
            yield False, node.id
        elif isinstance(node, ast.alias):
            yield True, node.name
        elif isinstance(node, ast.Attribute) and ast.unparse(node).partition(".")[0] in imported:
            yield True, node.attr


def _only_defined(node: ast.stmt) -> list[str | None]:
    """The names that the statement defines, if running it does nothing else."""
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
        names, is_pure = [node.name], not any(map(_has_effect, [node.args, *_as_calls(node.decorator_list)]))
    elif isinstance(node, ast.ClassDef):  # A base class may take note of its subclasses.
        members = (member for member in node.body if not isinstance(member, ast.Pass))
        is_plain = not (node.bases or node.keywords or any(map(_has_effect, _as_calls(node.decorator_list))))
        names, is_pure = [node.name], is_plain and all(map(_only_defined, members))
    elif isinstance(node, (ast.Assign, ast.AnnAssign)):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        names = [target.id for target in targets if isinstance(target, ast.Name)]
        is_pure = len(names) == len(targets) and not _has_effect(node)
    else:
        names, is_pure = ["__doc__"], isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    # Python itself looks for names such as `__getattr__`.
    return [*names] if is_pure and "__getattr__" not in names else []


def _as_calls(decorators: Iterable[ast.expr]) -> list[ast.expr]:
    return [node if isinstance(node, ast.Call) else ast.Call(node, [], []) for node in decorators]


def _has_effect(node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] not in _PURE_CALLS:
        return True
    return any(map(_has_effect, [node.args] if isinstance(node, ast.Lambda) else ast.iter_child_nodes(node)))


class LoadedCode:
    """Digests within one run, which began at the time `since`. The files are as the workers found them then."""

    def __init__(self, fingerprints: Fingerprints, since: float) -> None:
        self._fingerprints = fingerprints
        self._since = since
        self._contents: dict[str, bytes] = {}

    def loaded(self, modules: Mapping[str, str], definitions: Iterable[tuple[str, str]]) -> Loaded:
        """A module that none of the job's functions refers to was reached in some other way, so all of it counts."""
        known = self._fingerprints.modules_referred_to()
        return Loaded(
            tuple((name, file, name not in known) for name, file in sorted(modules.items())),
            tuple(sorted(own for own in definitions if own[0] in modules or own[0] == "__main__")),
        )

    def digests(self, loaded: Loaded, task: Fingerprint) -> dict[str, bytes]:
        """Each under the clause that says that it has changed. Raises `NoFingerprint`."""
        run, found = self._fingerprints, Fingerprint()
        for module, name in loaded.definitions:
            if (definition := run.find(module, name)) is not None:
                found.include(run.once(definition))
        # A module that only workers load can read what the script has set in the others.
        for name, file, _ in loaded.modules:
            if name not in run.modules and file.endswith(".py"):
                package = name if file.endswith("__init__.py") else name.rpartition(".")[0]
                found.include(run.of(Imports(self._source(name, file).code, package)))
        any_module = task.chooses_modules or found.chooses_modules
        for name, _, _ in loaded.modules if any_module else ():
            if name in run.modules:
                found.include(run.once(run.modules[name]))
        texts, in_part = {}, {}
        for name, file, is_whole in loaded.modules:
            is_one_of_many = is_whole and len(loaded.modules) > _MOST_PARSED
            if not file.endswith(".py") or (
                is_one_of_many and len(self._content(name, file)) > _SHORT_MODULE
            ):
                texts[name] = repr(self._content(name, file))
            elif is_whole or any_module:
                texts[name] = self._source(name, file).text
            else:
                in_part[name] = self._source(name, file)
        texts |= _used_statements(in_part, task.names | found.names)
        sources = {
            f"the module {name} has changed": blake2b(text.encode(), digest_size=16).digest()
            for name, text in texts.items()
        }
        return found.parts | sources

    def _content(self, name: str, file: str) -> bytes:
        if file not in self._contents:
            try:
                with open(file, "rb") as source:
                    data = source.read()
                    if os.fstat(source.fileno()).st_ctime > self._since:
                        raise NoFingerprint(f"{file} was changed during the run")
            except OSError as error:
                # The file may be a member of a zip archive, which the task is seen to open.
                if name not in self._fingerprints.modules and not isinstance(error, NotADirectoryError):
                    raise NoFingerprint(f"{file} cannot be read") from None
                data = b""
            self._contents[file] = data
        return self._contents[file]

    def _source(self, name: str, file: str) -> _ModuleSource:
        try:
            return _parsed(self._content(name, file), file)
        except (SyntaxError, ValueError, RecursionError):
            raise NoFingerprint(f"{file} cannot be parsed") from None


def _used_statements(sources: Mapping[str, _ModuleSource], names: Iterable[str]) -> dict[str, str]:
    """By module, the text of the statements that define these names, that do more than define, or that those use."""
    waiting = [(module, name) for module in sources for name in (None, *names)]
    used: set[tuple[str, str | None]] = set()
    while waiting:
        module, name = place = waiting.pop()
        if place not in used and name in sources[module].statements:
            used.add(place)
            for statement in sources[module].statements[name]:
                for anywhere, mentioned in statement.mentions:
                    waiting += ((other, mentioned) for other in (sources if anywhere else [module]))
    texts = {}
    for module, source in sources.items():
        own = sorted(
            (str(name), [s.text for s in found])
            for name, found in source.statements.items()
            if (module, name) in used
        )
        # Importing one of the user's modules runs it, whether or not a name of it is used.
        texts[module] = repr((own, [name for level, name in source.imports if level or _is_local(name)]))
    return texts


def _is_local(name: str) -> bool:
    spec = PathFinder.find_spec(name.partition(".")[0])
    return spec is not None and is_local_file(name, spec.origin or "")
