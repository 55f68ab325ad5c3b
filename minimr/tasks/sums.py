"""Sums that do not depend on how the values were split.

A partial sum is itself something to add up: a number, a tuple of partial sums, or `Terms`.
"""

from collections.abc import Sequence
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal, localcontext
from functools import reduce
from itertools import chain, starmap
from math import fsum, inf, isfinite
from operator import add, neg
from typing import Any

_EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)


class Terms(list[Any]):
    """Numbers whose exact total stands for a sum of floats."""

    __slots__ = ()


def alike_sums(groups: Sequence[Sequence[Any]]) -> list[Any] | None:
    """Each group's partial sum, with few Python calls. None unless the values are of one common kind."""
    values = list(chain.from_iterable(groups))
    kinds = set(map(type, values))
    if kinds <= {int, bool}:
        return list(map(sum, groups))
    if kinds == {tuple} and len(set(map(len, values))) == 1 and values[0]:
        columns = list(map(alike_sums, zip(*starmap(zip, groups))))
        return None if None in columns else list(zip(*columns))
    try:
        if kinds == {Decimal}:
            with localcontext(_EXACT):
                return list(map(sum, groups))
        if kinds == {float}:
            return _float_sums(groups)
        if kinds <= {float, Terms}:
            return alike_sums(list(map(_spread, groups)))
    except (ArithmeticError, ValueError):
        pass
    return None


def _float_sums(groups: Sequence[Sequence[float]]) -> list[Any]:
    """Two terms are nearly always enough, and the first two rounds of `_float_terms` run on all groups."""
    highs = list(map(fsum, groups))
    lows = list(map(fsum, map(chain, groups, zip(map(neg, highs)))))
    rests = map(fsum, map(chain, groups, zip(map(neg, highs), map(neg, lows))))
    return [
        _float_terms(values) if rest else Terms((high, low)) if low else high + 0.0  # Never -0.0.
        for values, high, low, rest in zip(groups, highs, lows, rests)
    ]


def _spread(values: Sequence[Any]) -> list[Any]:
    return [term for value in values for term in (value if type(value) is Terms else (value,))]


def partial_sum(values: Sequence[Any]) -> Any:
    kinds = set(map(type, values))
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
        raise TypeError("a value is None, as an empty typed field is; skip it in the mapper")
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
        if not isinstance(value, Rational):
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
    if type(total) is tuple:
        return tuple(map(rounded, total))
    if type(total) is not Terms:
        return total
    if type(total[-1]) is float or not isfinite(total[0]):
        return total[0]
    exact = _fraction(total)
    try:
        return float(exact)
    except OverflowError:
        return inf if exact > 0 else -inf
