"""Loading YAML into nodes: any usual encoding, no guessing of types, and bounded cost."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from runner_agent.config import limits
from runner_agent.config.nodes import Items, Location, Node, Scalar, Table, as_scalar, as_table
from runner_agent.errors import InputError

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CORE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "seq", "map")}
_QUOTE_HINT = "put the value in quotes, or on its own lines after |"


def load_document(path: Path) -> Node:
    return parse_document(read_text(path), str(path))


def load_table(path: Path) -> Any:
    """One of the kit's own data files, as plain values."""
    return yaml.load(path.read_bytes(), _LOADER)


def read_text(path: Path, most_bytes: int = limits.MAX_FILE_BYTES) -> str:
    try:
        with open(path, "rb") as file:
            raw = file.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}", "check the path", path) from None
    if len(raw) > most_bytes:
        hint = "split it, or move long scripts into files of their own"
        raise InputError(f"the file is larger than {most_bytes >> 20} MiB", hint, path)
    encoding = _encoding_of(raw)
    try:
        return raw.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(
            f"byte 0x{raw[error.start]:02x} is not valid {encoding.upper()}",
            "save the file as UTF-8",
            Location(str(path), line),
        ) from None


def _encoding_of(raw: bytes) -> str:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return encoding
    if b"\0" in raw[:2]:
        return "utf-16-be" if raw[0] == 0 else "utf-16-le"
    return "utf-8"


def parse_document(text: str, name: str) -> Node:
    builder = _Builder(name)
    for event in parse_events(text, name):
        builder.take(event)
    if builder.root is None:
        raise InputError("the file is empty", "save it with its contents first", Location(name, 1))
    return builder.root


def parse_events(text: str, name: str) -> Iterator[yaml.Event]:
    try:
        yield from yaml.parse(text, Loader=_LOADER)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, name) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, max(text.find(chr(error.character)), 0)) + 1
        raise InputError(
            f"control character U+{error.character:04X} is not allowed", "delete it", Location(name, line)
        ) from None


def _syntax_error(error: yaml.MarkedYAMLError, text: str, name: str) -> InputError:
    lines = text.splitlines() or [""]
    number = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    line = lines[number]
    indent = line[: len(line) - len(line.lstrip())]
    cause = f"not valid YAML: {error.problem}"
    if error.context and error.context_mark:
        cause += f" ({error.context}, from line {error.context_mark.line + 1})"
    if indent.strip(" ") or "\xa0" in "".join(lines[max(number - 1, 0) : number + 1]):
        hint = "use plain spaces, not tabs or no-break spaces"
    elif line.startswith("```"):
        hint = "remove the Markdown fence around the file"
    elif "${{" in line:
        hint = "inside [ ] or { }, a value with ${{ }} needs quotes"
    else:
        hint = f"check the indentation; if the value holds ': ' or starts with punctuation, {_QUOTE_HINT}"
    return InputError(cause, hint, Location(name, number + 1))


@dataclass
class _Value:
    """A node, with the size that it has once its aliases are expanded."""

    node: Node
    anchor: str | None = None
    count: int = 1
    characters: int = 0
    depth: int = 0


class _Builder:
    """Builds nodes from parser events, without recursion, so that depth is refused as it is met."""

    def __init__(self, name: str) -> None:
        self.root: Node | None = None
        self._name = name
        self._open: list[tuple[_Value, list[Node]]] = []
        self._anchors: dict[str, _Value] = {}
        self._count = 0
        self._characters = 0

    def take(self, event: yaml.Event) -> None:
        where = Location(self._name, event.start_mark.line + 1 if event.start_mark else 1)
        tag = getattr(event, "tag", None)
        if tag and tag not in _CORE_TAGS:
            # YAML would drop the "!" of `run: ! grep ...` without a word.
            raise InputError(f'YAML reads "{tag}" as a tag', _QUOTE_HINT, where)
        if isinstance(event, yaml.ScalarEvent):
            if "\0" in event.value:
                raise InputError("a value holds a NUL character", "delete it", where)
            scalar = Scalar(where, event.value, event.style or "")
            self._add(self._counted(_Value(scalar, event.anchor, characters=len(event.value)), where))
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                hint = f"define &{event.anchor} above it, or {_QUOTE_HINT}"
                raise InputError(f"alias *{event.anchor} has no anchor", hint, where)
            self._add(self._counted(self._anchors[event.anchor], where))
        elif isinstance(event, yaml.CollectionStartEvent):
            empty = Items(where, []) if isinstance(event, yaml.SequenceStartEvent) else Table(where, {}, {})
            self._open.append((self._counted(_Value(empty, event.anchor, depth=1), where), []))
        elif isinstance(event, yaml.CollectionEndEvent):
            value, children = self._open.pop()
            if isinstance(value.node, Table):
                _fill_table(value.node, children)
            else:
                value.node = Items(value.node.where, children)
            self._add(value)

    def _counted(self, value: _Value, where: Location) -> _Value:
        self._count += value.count
        self._characters += value.characters
        if len(self._open) + value.depth > limits.MAX_DEPTH:
            raise InputError(f"values nest more than {limits.MAX_DEPTH} deep", "flatten them", where)
        if self._count > limits.MAX_VALUES or self._characters > limits.MAX_EXPANDED_BYTES:
            raise InputError(
                f"the file holds more than {limits.MAX_VALUES:,} values or 32 MiB, aliases included",
                "split it, or use fewer aliases",
                where,
            )
        return value

    def _add(self, value: _Value) -> None:
        if value.anchor:
            self._anchors[value.anchor] = value
        if self._open:
            parent, children = self._open[-1]
            children.append(value.node)
            parent.count += value.count
            parent.characters += value.characters
            parent.depth = max(parent.depth, value.depth + 1)
        elif not (isinstance(value.node, Scalar) and value.node.is_null):
            if self.root is not None:
                raise InputError("a second YAML document starts here", "remove the ---", value.node.where)
            self.root = value.node


def _fill_table(table: Table, children: list[Node]) -> None:
    merged: list[Node] = []
    for key_node, value in zip(children[::2], children[1::2], strict=True):
        key = as_scalar(key_node, "a key")
        if key.text == "<<" and not key.style:
            merged += value.items if isinstance(value, Items) else [value]
        elif key.text in table.keys:
            first = table.keys[key.text].line
            raise InputError(f'duplicate key "{key.text}"', f"it is first set on line {first}", key.where)
        else:
            table.values[key.text], table.keys[key.text] = value, key.where
    for node in merged:
        source = as_table(node, "what << merges")
        for name, value in source.values.items():
            table.values.setdefault(name, value)
            table.keys.setdefault(name, source.keys[name])
