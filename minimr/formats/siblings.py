"""What the files of one source mean for how each is read."""

from collections.abc import Sequence

from minimr.columns import find_column, folded
from minimr.errors import JobFailed
from minimr.formats.conversion import has_decimal_commas
from minimr.formats.layout import Layout
from minimr.formats.options import ReadOptions
from minimr.formats.spellings import EITHER_MARK


def reconciled(files: Sequence[tuple[str, Layout]], options: ReadOptions) -> list[Layout]:
    """A column has the spelling and the place of its first appearance."""
    if options.header is None and not options.columns:
        _check_headers(files)
    known: dict[str, int] = {}
    # Files that are alike share one layout, in memory and in pickles.
    shared = {layout: layout for _, layout in files}
    commas = any(map(has_decimal_commas, shared))
    for layout in shared:
        shared[layout] = _aligned(_doubting(layout) if commas else layout, known)
    return [shared[layout] for _, layout in files]


def _check_headers(files: Sequence[tuple[str, Layout]]) -> None:
    first, names = "", set[object]()
    for path, layout in files:
        own = set(map(folded, layout.columns or ()))
        if own and names and names.isdisjoint(own) and layout.quoted and not layout.verbatim:
            raise JobFailed(
                f"{path}: Its first row shares no column name with {first}, so one of them may have no header. "
                "Set `columns` to name the columns, or `header: true` if each file has a header."
            )
        first = first if names else path
        names |= own


def _doubting(layout: Layout) -> Layout:
    """Where another file has decimal commas, 1.200 is unclear in a column that proves no mark itself."""
    proven = tuple(dict(layout.spellings))
    numbers = [name for name, kind in layout.types if kind in ("int", "float", "decimal")]
    doubts = tuple((name, EITHER_MARK) for name in numbers if find_column(name, proven) is None)
    return layout._replace(spellings=layout.spellings + doubts)


def _aligned(layout: Layout, known: dict[str, int]) -> Layout:
    """Adds the layout's new columns to `known`."""
    if not layout.columns:
        return layout
    own, earlier = layout.columns, tuple(known)
    distinct = len(set(map(folded, own))) == len(own)
    spelled = {}
    for name in own:
        position = find_column(name, earlier) if distinct and name not in known else None
        spelled[name] = name if position is None else earlier[position]
        known.setdefault(spelled[name], len(known))
    columns = tuple(spelled.values())
    order = tuple(sorted(columns, key=known.__getitem__))
    return layout._replace(
        columns=columns,
        order=None if order == columns else order,
        types=tuple((spelled[name], kind) for name, kind in layout.types),
        spellings=tuple((spelled.get(name, name), spelling) for name, spelling in layout.spellings),
    )
