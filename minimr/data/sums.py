"""Sums that do not depend on how the values were split.

A partial sum is itself something to add up: a number, a tuple of partial sums, `Terms` or `ArrayTerms`.
"""

import sys
from collections.abc import Sequence
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal, localcontext
from functools import reduce
from itertools import chain
from math import fsum, inf, isfinite
from operator import add, neg
from typing import Any

from minimr.data.scalars import is_foreign, plain_column

_EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)


class Terms(list[Any]):
    """Numbers whose exact total stands for a sum of floats."""

    __slots__ = ()


class ArrayTerms:
    """Arrays whose exact total, position by position, stands for a sum of arrays or of Series."""

    def __init__(self, values: Sequence[Any]) -> None:
        import numpy

        first = values[0]
        self.labels: Any = first.labels if type(first) is ArrayTerms else getattr(first, "index", None)
        rows: list[Any] = []
        for value in values:
            labels = value.labels if type(value) is ArrayTerms else getattr(value, "index", None)
            if (labels is None) != (self.labels is None) or not (
                labels is None or labels.equals(self.labels)
            ):
                raise TypeError("the Series differ in their labels")
            rows += value.rows if type(value) is ArrayTerms else [numpy.asarray(value)]
        if len({row.shape for row in rows}) > 1:
            raise TypeError("the arrays differ in shape")
        stack = numpy.array(rows)
        if stack.dtype.kind == "f":
            self.rows: list[Any] = _exact_rows(stack.astype(float))
        elif stack.dtype.kind in "biu":
            largest = max(int(stack.max(initial=0)), -int(stack.min(initial=0)))
            self.rows = [stack.sum(axis=0, dtype="int64" if largest * len(rows) < 1 << 63 else object)]
        else:
            self.rows = [stack.sum(axis=0)]

    @property
    def nbytes(self) -> int:
        return sum(row.nbytes for row in self.rows)

    def rounded(self) -> Any:
        import numpy

        total = self.rows[0]
        if len(self.rows) > 1:
            columns = numpy.array(self.rows).reshape(len(self.rows), -1).T.tolist()
            total = numpy.array([rounded(_float_terms(column)) for column in columns]).reshape(total.shape)
        return total if self.labels is None else sys.modules["pandas"].Series(total, self.labels)


def _exact_rows(stack: Any) -> list[Any]:
    """A few rows with the same exact total as the many of `stack` (Rump, Ogita and Oishi's extraction)."""
    import numpy

    rows = []
    if not (finite := numpy.isfinite(stack)).all():
        with numpy.errstate(invalid="ignore"):
            rows.append(numpy.where(finite, 0, stack).sum(axis=0))
        stack = numpy.where(finite, stack, 0)
    while stack.any():
        exponents = numpy.frexp(abs(stack).max(axis=0))[1] + (len(stack) + 1).bit_length()
        if exponents.max() > 1023:
            return [*rows, *stack]
        # Adding and taking away a large power of two leaves only high bits, which add up without rounding.
        power = numpy.ldexp(1.0, exponents)
        high = (stack + power) - power
        rows.append(high.sum(axis=0))
        stack = stack - high
    return rows or [stack.sum(axis=0)]


def _spread(values: Sequence[Any]) -> list[Any]:
    return [term for value in values for term in (value if type(value) is Terms else (value,))]


def partial_sum(values: Sequence[Any]) -> Any:
    kinds = set(map(type, values))
    if any(map(is_foreign, kinds)):
        values = plain_column(values, kinds)
        kinds = set(map(type, values))
    if any(
        kind is ArrayTerms or (is_foreign(kind) and kind.__name__ in ("ndarray", "Series")) for kind in kinds
    ):
        return ArrayTerms(values)
    if kinds <= {int, bool}:
        return sum(values)
    if kinds == {float}:
        return _float_terms(values)
    if Terms in kinds or any(issubclass(kind, float) for kind in kinds):
        return _mixed_terms(_spread(values))
    if all(issubclass(kind, (tuple, list)) for kind in kinds):
        if len(set(map(len, values))) > 1:
            raise TypeError("the tuples differ in length")
        return tuple([partial_sum(column) for column in zip(*values)])
    if any(issubclass(kind, (str, bytes)) for kind in kinds):
        raise TypeError("a value is text; convert it in the mapper, or give its column a type under `types`")
    if type(None) in kinds:
        raise TypeError("a value is None, as an empty typed field is; filter it out, or use `aggregate`")
    if Decimal in kinds:
        with localcontext(_EXACT):
            return sum(values)
    return reduce(add, values)


def _mixed_terms(values: list[Any]) -> Any:
    from numbers import Rational

    floats = _float_terms([value for value in values if isinstance(value, float)])
    exact = [value for value in values if not isinstance(value, float)]
    if not exact:
        return floats
    for value in exact:
        if type(value) is not int and not isinstance(value, Rational):
            partial_sum([value])
            raise TypeError(f"a float cannot be added to a {type(value).__name__}")
    return Terms([*(floats if type(floats) is Terms else [floats]), sum(exact)])


def _float_terms(values: Sequence[float]) -> Any:
    terms: list[float] = []
    try:
        # Each round finds what the roundings so far have left over.
        while term := fsum(chain(values, map(neg, terms))):
            if not isfinite(term):
                return term
            terms.append(term)
    except (OverflowError, ValueError):
        unbounded = [value for value in values if not isfinite(value)]
        return sum(unbounded) if unbounded else Terms([0.0, _fraction(values)])
    return Terms(terms) if len(terms) > 1 else fsum(terms)


def _fraction(values: Sequence[Any]) -> Any:
    from fractions import Fraction

    return sum(map(Fraction, values))


def rounded(total: Any) -> Any:
    """The sum that a partial sum stands for."""
    if type(total) is float:
        return total + 0.0  # A sum is never -0.0, even of one value.
    if type(total) is tuple:
        return tuple(map(rounded, total))
    if type(total) is ArrayTerms:
        return total.rounded()
    if type(total) is not Terms:
        return total
    if type(total[-1]) is float or not isfinite(total[0]):
        return total[0]
    exact = _fraction(total)
    try:
        return float(exact)
    except OverflowError:
        return inf if exact > 0 else -inf
