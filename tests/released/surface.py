"""Describes the public functions, classes and commands as JSON, and finds what a change to them breaks."""

import dataclasses
import enum
import inspect
import math
import typing

import numpy as np
import typer

import convolt
from convolt.cli.main import app

# Only convolt makes these, from arguments that users cannot get, so their constructors are not public.
NOT_CONSTRUCTED = {"DeviceArray", "GGUFFile", "Model", "Profile", "Program", "Tensor"}
NOT_OPERATORS = {"__init__", "__post_init__", "__getnewargs__", "__setattr__", "__delattr__", "__repr__"}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def surface():
    """Returns a description of everything public, under names such as `ops.pad` and `convolt perf -j`."""
    public = {name: getattr(convolt, name) for name in convolt.__all__ if name != "ops"}
    public |= {f"ops.{name}": getattr(convolt.ops, name) for name in convolt.ops.__all__}
    public["GGUFFile"] = typing.get_type_hints(convolt.read_gguf)["return"]
    found = {}
    for name, value in public.items():
        found |= _class(name, value) if inspect.isclass(value) else {name: _function(value)}
    return found | _command("convolt", typer.main.get_command(app))


def _function(function):
    """Describes each parameter as its name, its kind and, if it has one, its default."""
    described = [
        [each.name, each.kind.name] + [repr(each.default)] * (each.default is not each.empty)
        for each in inspect.signature(function).parameters.values()
    ]
    return {"parameters": described}


def _class(name, kind):
    bases = [base.__name__ for base in kind.__mro__[1:] if base.__module__ == "builtins" or _exported(base)]
    found = {name: {"bases": bases}}
    if name not in NOT_CONSTRUCTED and not issubclass(kind, Exception):
        found[name] |= _function(kind)
    members = {each.name: None for each in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else {}
    if kind is convolt.DeviceArray:  # its shape is set on the instance
        members |= vars(convolt.compile(lambda x: x, "cpu")(np.zeros(1), keep=True))
    for base in reversed(kind.__mro__):
        members |= vars(base) if base.__module__.startswith("convolt") else {}
    for member, value in members.items():
        if inspect.isfunction(value) and member.startswith("__"):
            found |= {f"{name}.{member}": {}} if member not in NOT_OPERATORS else {}
        if not member.startswith("_") or member == "__call__":
            found[f"{name}.{member}"] = _function(value) if inspect.isfunction(value) else {"attribute": True}
    return found


def _exported(kind):
    return getattr(convolt, kind.__name__, None) is kind


def _command(name, command):
    arguments = [each for each in command.params if not each.opts[0].startswith("-")]
    found = {name: {}} | {f"{name} argument {n}": _cli_value(each) for n, each in enumerate(arguments, 1)}
    for option in (each for each in command.params if each not in arguments):
        found |= {
            f"{name} {spelling}": _cli_value(option) for spelling in option.opts + option.secondary_opts
        }
    for subname, subcommand in getattr(command, "commands", {}).items():
        found |= _command(f"{name} {subname}", subcommand)
    return found


def _cli_value(parameter):
    """Describes what a command's option or argument accepts."""
    kind = parameter.type_descriptor.annotation
    kind = typing.get_args(kind)[0] if typing.get_origin(kind) is list else kind
    if typing.get_origin(kind) is typing.Literal:
        takes = [str(each) for each in typing.get_args(kind)]
    elif inspect.isclass(kind) and issubclass(kind, enum.Enum):
        takes = [str(each.value) for each in kind]
    else:
        takes = {bool: "nothing", int: "integer", float: "number"}.get(kind, "text")
    described = {
        "takes": takes,
        "required": parameter.required,
        "repeats": parameter.multiple or parameter.nargs == -1,
        "default": parameter.default,
        "least": getattr(parameter, "min", None),
        "most": getattr(parameter, "max", None),
    }
    return {key: value for key, value in described.items() if value is not None and value is not False}


def breaks(old, new):
    """Lists the ways in which a program written for the surface `old` would fail or differ under `new`."""
    found = [f"{name} is gone" for name in old if name not in new]
    for name, now in new.items():
        if name in old:
            found += [f"{name}: {each}" for each in _changes(old[name], now)]
        elif now.get("required") and name.partition(" -")[0].partition(" argument")[0] in old:
            found.append(f"{name} is new and required")
    return found


def _changes(old, new):
    yield from (f"is no longer a {base}" for base in old.get("bases", ()) if base not in new.get("bases", ()))
    if old.get("attribute") != new.get("attribute"):
        yield "changed between an attribute and a method"
    elif "parameters" in old:
        yield from _parameter_changes(old["parameters"], new["parameters"])
    elif "takes" in old:
        yield from _cli_changes(old, new)


def _parameter_changes(old, new):
    matched = []
    for position, (name, kind, *default) in enumerate(old):
        if kind.startswith("VAR_"):
            fits = [each for each in new if each[1] == kind]
            if kind == "VAR_POSITIONAL":  # a new parameter before it would take its first value
                fits = [each for each in fits if each in new[position : position + 1]]
        elif kind == "KEYWORD_ONLY":
            fits = [each for each in new if each[0] == name and "KEYWORD" in each[1]]
        elif kind == "POSITIONAL_ONLY":
            fits = [each for each in new[position : position + 1] if each[1] in POSITIONAL]
        else:
            fits = [each for each in new[position : position + 1] if each[:2] == [name, kind]]
        matched += fits
        if not fits:
            yield f"{name} cannot be passed as before"
        elif default and fits[0][2:] != default:
            yield f"the default of {name} is no longer {default[0]}"
    for name, kind, *default in (each for each in new if each not in matched):
        if not default and not kind.startswith("VAR_"):
            yield f"{name} is new and required"


def _cli_changes(old, new):
    was, now = old["takes"], new["takes"]
    if isinstance(was, list) and isinstance(now, list):
        accepted = set(was) <= set(now)
    else:
        accepted = was == now or (was, now) == ("integer", "number") or (now == "text" and was != "nothing")
    if not accepted:
        yield f"took {was}, and now takes {now}"
    if new.get("required") and not old.get("required"):
        yield "is now required"
    if old.get("repeats") and not new.get("repeats"):
        yield "can no longer be repeated"
    if not old.get("required") and old.get("default") != new.get("default"):
        yield f"the default is no longer {old.get('default')}"
    if new.get("least", -math.inf) > old.get("least", -math.inf):
        yield f"refuses values under {new['least']}"
    if new.get("most", math.inf) < old.get("most", math.inf):
        yield f"refuses values over {new['most']}"
