"""Lets several commands share a run of options that is declared once, as the fields of a dataclass."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any


class OptionGroup:
    """The base of a dataclass whose fields are annotated as typer's options, or are groups themselves."""


def takes_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the options of each group in the place of the command's parameter of that type."""

    @functools.wraps(command)
    def with_flat_options(**values: Any) -> None:
        _call(command, values)

    flat = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in _flattened(command)]
    with_flat_options.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    with_flat_options.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return with_flat_options


@functools.cache
def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(function, eval_str=True).parameters.values())


def _is_group(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.annotation, type) and issubclass(parameter.annotation, OptionGroup)


def _flattened(function: Callable[..., Any]) -> Iterator[inspect.Parameter]:
    for parameter in _parameters(function):
        yield from _flattened(parameter.annotation) if _is_group(parameter) else [parameter]


def _call(function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
    arguments = {
        parameter.name: _call(parameter.annotation, values)
        if _is_group(parameter)
        else values[parameter.name]
        for parameter in _parameters(function)
    }
    return function(**arguments)
