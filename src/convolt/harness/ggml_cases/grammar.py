"""Parses ggml's case strings, and reads the lists and logs that hold them."""

from __future__ import annotations

import dataclasses
import functools
import io
import json
import re
import sys
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from convolt.errors import FileError, UsageError
from convolt.formats.dtypes import DType, dtype_named
from convolt.harness.ggml_cases.case import Case, require
from convolt.harness.ggml_cases.graphs import case_graph
from convolt.harness.ggml_cases.kinds import KINDS, OPS
from convolt.input_limits import CASE_LENGTH, CASE_NUMBER, LOG_BYTES

CASE = re.compile(r"\b([A-Z][A-Z0-9_]*)\((\w+=[^()\n]*)\)")
_FIELD = re.compile(r"(\w+)=(\[[^\]]*\]|[^,\[\]=]*)(?:,|$)")
_COLOUR = re.compile(r"(?:\x1b|\u241b|\ufffd|\^\[|\\033|\\e)?\[[0-9;]*m")


def parse(text: str) -> Case:
    """Parses one case string. It raises `UsageError` unless the shapes and types fit together."""
    if len(text) > CASE_LENGTH.most:
        raise UsageError(f"{text[:40]!r}... is over the limit of {CASE_LENGTH}")
    try:
        match = CASE.fullmatch("".join(text.split()))
        if match is None:
            raise UsageError("a case looks like OP(name=value,...)")
        case = _instance(op_named(match[1]), _fields(match[2]))
        case_graph(case)
    except UsageError as error:
        raise UsageError(f"{text.strip()!r}: {error}") from None
    return case


def op_named(name: str) -> str:
    if name.upper() not in OPS:
        raise UsageError(f"unknown op {name!r:.80}; the ops are {', '.join(OPS)}")
    return name.upper()


def read_lines(path: Path) -> Iterator[str]:
    """Gives the lines of a list or log without their colour codes. The path `-` is standard input."""
    if str(path) != "-":
        data = LOG_BYTES.read_file(path)
    elif sys.stdin is None:
        raise FileError("cannot read standard input: it is closed")
    else:
        data = LOG_BYTES.read_stream(sys.stdin.buffer, "standard input")
    data = data.lstrip(b"\0")  # a log that was emptied while its program ran starts with a hole
    lines = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace")
    return (_COLOUR.sub("", line) for line in lines)


def _fields(text: str) -> dict[str, str]:
    fields: dict[str, str] = {}
    position = 0
    while position < len(text):
        match = _FIELD.match(text, position)
        if match is None:
            raise UsageError(f"expected name=value at {text[position:][:30]!r}")
        require(match[1] not in fields, f"{match[1]} is given twice")
        fields[match[1]], position = match[2], match.end()
    return fields


def _instance(op: str, given: dict[str, str]) -> Case:
    def renamed(kind: Any) -> dict[str, str]:
        return {kind.former_names.get(name, name): value for name, value in given.items()}

    forms: list[Any] = [kind for kind in KINDS if kind.op == op]
    kind = max(forms, key=lambda form: len(renamed(form).keys() & _field_types(form).keys()))
    fields, known = renamed(kind), _field_types(kind)
    for name in fields:
        require(name in known, f"{op} has no field {name}; its fields are {', '.join(known)}")
    for field in dataclasses.fields(kind):
        require(field.name in fields or field.default is not dataclasses.MISSING, f"{field.name} is missing")
    case: Case = kind(**{name: _value(name, text, known[name]) for name, text in fields.items()})
    return case


@functools.cache
def _field_types(kind: type) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _value(name: str, text: str, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _value(name, text, arguments[0])
    if origin is tuple:
        items = text[1:-1].split(",") if text.startswith("[") else []
        require(len(items) == len(arguments), f"{name} needs {len(arguments)} numbers in brackets")
        return tuple(_value(name, item, int) for item in items)
    if origin is Literal:
        require(text in arguments, f"{name} is one of {', '.join(arguments)}, not {text!r}")
        return text
    if kind is DType:
        return dtype_named(text)
    if kind is bool:
        require(text in ("0", "1"), f"{name} is 0 or 1, not {text!r}")
        return text == "1"
    require(re.fullmatch(r"-?[0-9]+", text) is not None, f"{name} needs a whole number, not {text!r}")
    require(abs(int(text)) <= CASE_NUMBER.most, f"{name} is over the limit of {CASE_NUMBER}")
    return int(text)
