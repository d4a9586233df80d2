"""Expanding a matrix into rows, by GitHub's rules for `include` and `exclude`."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from runner_agent.config import limits
from runner_agent.config.nodes import Items, Location, Node, Scalar, Table, as_list, as_table
from runner_agent.errors import InputError, suggest

Value = str | list["Value"] | dict[str, "Value"] | None


class Row(NamedTuple):
    values: dict[str, Value]
    label: str = ""  # the values that tell it from its siblings


def expand_matrix(node: Node) -> list[Row]:
    table = as_table(node, '"matrix"')
    _refuse_keys_alike(table)
    axes = {
        key: [plain_value(item) for item in _bounded_list(table, key)]
        for key in table.values
        if key not in ("include", "exclude")
    }
    for key, values in axes.items():
        if not values:
            raise InputError(f'matrix axis "{key}" is empty', "give it a value", table.keys[key])
    if len(axes) > limits.MAX_MATRIX_AXES:
        raise InputError(f"the matrix has more than {limits.MAX_MATRIX_AXES} axes", "use fewer", table.where)
    spelling = {key.lower(): key for key in axes}
    excludes = [_respelt(entry, spelling) for entry in _excludes(table, axes)]
    includes = [_respelt(entry, spelling) for entry in _entries(table, "include")]
    if not axes and not includes:
        raise InputError("the matrix has no rows", "give it an axis or an include entry", table.where)

    rows = [Row(values, _label(values)) for values in _product(axes, excludes, table.where)]
    added = []
    for entry in includes:
        wanted = {key: value for key, value in entry.items() if key in axes}
        matching = [row for row in rows if _matches(wanted, row.values)]
        extras = {key: value for key, value in entry.items() if key not in axes}
        for row in matching:
            row.values.update(extras)
        if not matching:
            added.append(Row(entry, _label(entry)))
    rows += added
    if len(rows) > limits.MAX_MATRIX_ROWS:
        raise _too_many_rows(str(len(rows)), table.where)
    if not rows:
        raise InputError('"exclude" removes every row of the matrix', "exclude less", table.keys["exclude"])
    return rows


def find_key(values: Mapping[str, object], key: str) -> str | None:
    """The spelling that `values` has for `key`: matrix keys ignore case."""
    if key in values:
        return key
    return next((known for known in values if known.lower() == key.lower()), None)


def _product(
    axes: dict[str, list[Value]], excludes: list[dict[str, Value]], where: Location
) -> list[dict[str, Value]]:
    if not axes:
        return []
    size = math.prod(len(values) for values in axes.values())
    if size > (limits.MAX_MATRIX_COMBINATIONS if excludes else limits.MAX_MATRIX_ROWS):
        raise _too_many_rows(f"{size:,}" if size < 10**12 else "over a trillion", where)
    # Each value carries one bit for every exclude entry that it fits, so that a row costs a few ANDs.
    marked = [[(value, _fitting(key, value, excludes)) for value in values] for key, values in axes.items()]
    rows = []
    for combination in itertools.product(*marked):
        excluded_by = -1
        for _, fitting in combination:
            excluded_by &= fitting
        if not excluded_by:
            rows.append({key: value for key, (value, _) in zip(axes, combination, strict=True)})
            if len(rows) > limits.MAX_MATRIX_ROWS:
                raise _too_many_rows(f"more than {limits.MAX_MATRIX_ROWS}", where)
    return rows


def _fitting(key: str, value: Value, excludes: list[dict[str, Value]]) -> int:
    return sum(
        1 << bit for bit, entry in enumerate(excludes) if key not in entry or _matches(entry[key], value)
    )


def _matches(pattern: Value, value: Value) -> bool:
    """Mappings match on the keys named, lists by position, text by its spelling without regard to case."""
    if isinstance(pattern, dict):
        return isinstance(value, dict) and all(
            _matches(part, value.get(find_key(value, key) or key)) for key, part in pattern.items()
        )
    if isinstance(pattern, list):
        return isinstance(value, list) and len(pattern) <= len(value) and all(map(_matches, pattern, value))
    if isinstance(pattern, str) and isinstance(value, str):
        return pattern.lower() == value.lower()
    return pattern is None and value is None


def _too_many_rows(count: str, where: Location) -> InputError:
    cause = f"the matrix has {count} rows, and the limit is {limits.MAX_MATRIX_ROWS}"
    return InputError(cause, "shorten an axis, or split the job", where)


def _bounded_list(table: Table, key: str) -> list[Node]:
    items = as_list(table.values[key], f'matrix "{key}"')
    if len(items) > limits.MAX_MATRIX_LIST:
        raise _too_many_rows(f'{len(items):,} "{key}"', table.keys[key])
    return items


def _entries(table: Table, key: str) -> Iterator[Table]:
    for item in _bounded_list(table, key) if key in table.values else []:
        entry = as_table(item, f'each entry of "{key}"')
        if not entry.values:
            raise InputError(f'an entry of "{key}" is empty', "give it a key, or remove it", entry.where)
        yield entry


def _excludes(table: Table, axes: dict[str, list[Value]]) -> list[Table]:
    entries = list(_entries(table, "exclude"))
    for entry in entries:
        for key, where in entry.keys.items():
            if find_key(axes, key) is None:
                cause = f'"exclude" names "{key}", which is not an axis of the matrix'
                raise InputError(cause, suggest(key, axes, "axes"), where)
    return entries


def _respelt(entry: Table, spelling: dict[str, str]) -> dict[str, Value]:
    """The entry, with each key as the matrix first spelt it."""
    return {spelling.setdefault(key.lower(), key): value for key, value in _mapping(entry).items()}


def plain_value(node: Node) -> Value:
    if isinstance(node, Scalar):
        if "${{" in node.text:
            raise InputError("a matrix value cannot hold an expression", "write the value out", node.where)
        return None if node.is_null else node.text
    return [plain_value(item) for item in node.items] if isinstance(node, Items) else _mapping(node)


def _mapping(table: Table) -> dict[str, Value]:
    _refuse_keys_alike(table)
    return {key: plain_value(value) for key, value in table.values.items()}


def _refuse_keys_alike(table: Table) -> None:
    seen: dict[str, str] = {}
    for key, where in table.keys.items():
        if (first := seen.setdefault(key.lower(), key)) != key:
            raise InputError(
                f'duplicate key "{key}"', f'matrix keys ignore case, and "{first}" is set', where
            )


def _label(value: Value) -> str:
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return ", ".join(filter(None, map(_label, parts)))[:200]
    return " ".join((value or "")[:200].split())
