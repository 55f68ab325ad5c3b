"""`minimr store`."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

from minimr.api.store import Store
from minimr.config.typed import ParsingKeys, options_of
from minimr.errors import InvalidJob
from minimr.report.words import counted
from minimr.store.arguments import BlockKeys, HistogramKeys, PlacementKeys
from minimr.util.terminal import inert, table
from minimr.util.units import format_size

_BAR = 24


def configure(parser: argparse.ArgumentParser) -> None:
    where = "the store's folder (default: $MINIMR_STORE, else .minimr-store)"
    parser.add_argument("--store", metavar="DIR", help=where)
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def action(name: str, summary: str, *operands: str) -> argparse.ArgumentParser:
        # A flag that is not given stays unset, so that the defaults are those of `Store` alone.
        command = actions.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS
        )
        command.add_argument("--store", metavar="DIR", help=where)
        for operand in operands:
            command.add_argument(operand, metavar=operand.upper())
        return command

    _configure_put(action("put", "cut a file into blocks and place them on nodes", "file", "name"))
    action("get", "write a stored file's bytes to FILE, or with - to standard output", "name", "file")
    action("ls", "list the stored files")
    stat = action("stat", "show a file's blocks, and each node's histogram beside its target", "name")
    stat.add_argument("--json", action="store_true", help="print all of it as JSON")
    stat.add_argument(
        "-o", "--output", metavar="PAGE.html", help="draw the file's, nodes' and blocks' histograms"
    )
    balance = action("balance", "spread blocks onto all healthy nodes, by each file's own placement")
    balance.add_argument("name", metavar="NAME", nargs="?", default=None, help="default: every file")
    _configure_placement(balance)
    check = action("check", "verify every replica")
    check.add_argument(
        "--repair", action="store_true", help="restore bad and lacking replicas from good ones"
    )
    action("rm", "remove a stored file", "name")
    nodes = action("nodes", "list, add or remove nodes")
    nodes.add_argument("--add", metavar="DIR", nargs="+", action="extend", help="make a new node in each")
    nodes.add_argument(
        "--remove",
        metavar="N",
        type=int,
        nargs="+",
        action="extend",
        help="move a node's blocks to the others, or give it up if it is gone",
    )


def _configure_placement(parser: argparse.ArgumentParser) -> None:
    _add_flags(parser, PlacementKeys)
    parser.add_argument("--method", metavar="M", help="for histogram: search (default) or paper")


def _configure_put(parser: argparse.ArgumentParser) -> None:
    _add_flags(parser, BlockKeys)
    _configure_placement(parser)
    _add_flags(parser.add_argument_group("histograms"), HistogramKeys)
    _add_flags(parser.add_argument_group("how to read the file, as for a job's source"), ParsingKeys)


def _listed(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


# How a flag gives what is not one piece of text.
_FORMS: dict[str, dict[str, Any]] = {
    "columns": {"type": _listed},
    "types": {"type": _listed, "action": "extend"},
    "missing": {"action": "append"},
    "header": {"action": argparse.BooleanOptionalAction},
    "overwrite": {"action": "store_true"},
    "sample": {"type": float},
}


def _add_flags(parser: Any, keys: Any) -> None:
    for key, option in options_of(keys).items():
        form = {"type": int} if option.example == "N" else _FORMS.get(key, {})
        shown = {"metavar": option.example} if option.example else {}
        parser.add_argument(f"--{key.replace('_', '-')}", help=option.help, **shown, **form)


def execute(arguments: argparse.Namespace) -> int | None:
    options = {
        key: value for key, value in vars(arguments).items() if key not in ("command", "action", "store")
    }
    if "method" in options:
        options["placement"] = {
            "name": options.get("placement", "histogram"),
            "method": options.pop("method"),
        }
    status: int | None = _ACTIONS[arguments.action](Store(arguments.store), **options)
    return status


def _say(text: str) -> None:
    print(inert(text))


def _note(text: str) -> None:
    print(inert(text), file=sys.stderr)


def _print_table(rows: Sequence[Sequence[object]], alignments: str) -> None:
    cells = [[inert(str(cell)).replace("\n", "\\n") for cell in row] for row in rows]
    for line in table(cells, alignments):
        print(line.rstrip())


def _summary(stat: dict[str, Any]) -> str:
    text = (
        f"{stat['name']}: {format_size(stat['size'])} in {counted(len(stat['blocks']), 'block')} "
        f"on {counted(len(stat['nodes']), 'node')}, {counted(stat['replicas'], 'replica')} of each, "
        f"placed by {stat['placement']}"
    )
    if stat["key"] is None:
        return text
    if stat["unreadable"]:
        text += f"\n{counted(stat['unreadable'], 'record')} could not be read: stored, but not sampled"
    return (
        f"{text}\nkey {stat['key']}, {stat['sample'] * 100:g}% sampled: "
        f"fd {stat['fd']:,.1f}, deviation {stat['deviation']:,.1f}"
    )


def _put(store: Store, **options: Any) -> None:
    if "types" in options:
        pairs = [item.rpartition("=" if "=" in item else ":") for item in options["types"]]
        if not all(column for column, _, _ in pairs):
            raise InvalidJob(f"--types is like id=int,price=decimal, not {','.join(options['types'])!r}.")
        options["types"] = {column.strip(): kind.strip() for column, _, kind in pairs}
    _note(_summary(store.put(**options)))


def _get(store: Store, name: str, file: str) -> None:
    store.get(name, sys.stdout.buffer if file == "-" else file)


def _ls(store: Store) -> int:
    files = store.ls()
    columns = ("name", "size", "blocks", "nodes", "replicas", "placement", "key")
    shown = (f | {"size": format_size(f["size"]), "key": f["key"] or ""} for f in files if "error" not in f)
    if rows := [[file[column] for column in columns] for file in shown]:
        _print_table([columns, *rows], "<>>>><<")
    for file in files:
        if "error" in file:
            _note(f"minimr: {file['error']}")
    return int(len(rows) < len(files))


def _stat(store: Store, name: str, **options: Any) -> None:
    stat = store.stat(name)
    if "output" in options:
        store.draw(name, sys.stdout.buffer if options["output"] == "-" else options["output"])
    if options.get("json"):
        print(json.dumps(stat))
    if not options:
        _print_histograms(stat)


def _print_histograms(stat: dict[str, Any]) -> None:
    _say(_summary(stat))
    counts = (count for node in stat["nodes"] for count in node["histogram"] + node["target"])
    longest = max(counts, default=0)
    mark = "█" if (sys.stdout.encoding or "").lower().startswith("utf") else "#"

    def drawn(count: float) -> tuple[str, str]:
        return f"{count:,.0f}", (mark * round(_BAR * count / (longest or 1))).ljust(_BAR)

    for node in stat["nodes"]:
        away = f", {node['distance']:,.1f} from its target" if node["histogram"] else ""
        _say(f"\nnode {node['node']}: {counted(node['blocks'], 'block')}{away}  ({node['folder']})")
        groups = zip(stat["groups"], node["histogram"], node["target"])
        if rows := [(f"  {label}", *drawn(held), *drawn(target)) for label, held, target in groups]:
            _print_table([("  key", "held", "", "target", ""), *rows], "<><><")


def _balance(store: Store, **options: Any) -> None:
    done = store.balance(**options)
    rows = [
        (key, *(f"{done[when][key]:,.1f}" for when in ("before", "after"))) for key in ("fd", "deviation")
    ]
    _print_table([("", "before", "after"), *rows], "<>>")
    _say(f"Moved {done['moved']:,} of {counted(done['blocks'], 'block')}.")


def _check(store: Store, repair: bool = False) -> int:
    faults = store.check(repair=repair)
    for fault in faults:
        _say(fault.message)
    left = [fault for fault in faults if not fault.repaired]
    if not left:
        _note("Every replica is good.")
    elif not repair and not all(fault.lost for fault in left):
        _note("To restore replicas from good copies, run `minimr store check --repair`.")
    return int(bool(left))


def _nodes(store: Store, add: Sequence[str] = (), remove: Sequence[int] = ()) -> None:
    store.nodes(add=add, remove=remove)
    _print_table([(node["node"], node["folder"], node["trouble"] or "") for node in store.health()], "><<")
    if remove and (short := sum(file.get("lacking", 0) for file in store.ls())):
        _note(
            f"Blocks now lack {counted(short, 'replica')}. To restore them, run `minimr store check --repair`."
        )


_ACTIONS: dict[str, Any] = {
    "put": _put,
    "get": _get,
    "ls": _ls,
    "stat": _stat,
    "balance": _balance,
    "check": _check,
    "rm": Store.rm,
    "nodes": _nodes,
}
