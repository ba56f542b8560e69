"""Lists all that a user's program can name. At a release, save the list for the tests:

python -m tests.compatibility.interface > tests/fixtures/interfaces/COMMIT.json
"""

import argparse
import dataclasses
import functools
import inspect
import json
import types
import typing

import liquidjax
from liquidjax import config
from liquidjax.cli.parser import build_parser

_ADDED_BY_FLAX = ("parent", "name")


def interface():
    names = {}
    _add(names, "liquidjax", liquidjax, ())
    listed = {
        "names": names,
        "flags": dict(_flags("liquidjax", build_parser())),
        "config": config.flatten(None),
    }
    return json.loads(json.dumps(listed))


def _add(names, path, value, outer):
    """Adds a name, its members, and as `path()` the members of what it returns."""
    names[path] = _parameters(value)
    if isinstance(value, types.ModuleType):
        for name in getattr(value, "__all__", None) or _defined_in(value):
            _add(names, f"{path}.{name}", getattr(value, name), outer)
    elif isinstance(value, type):
        _add_members(names, path, value, outer)
    elif callable(value) and (returned := _returned_class(value)):
        _add_members(names, f"{path}()", returned, outer)


def _add_members(names, path, cls, outer):
    if cls in outer:
        return
    ours = [base for base in cls.__mro__ if base.__module__.startswith("liquidjax")]
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    for name in sorted({*fields, *(name for base in ours for name in vars(base))}):
        is_public = not name.startswith("_") or name == "__call__"
        if is_public and not (name in _ADDED_BY_FLAX and hasattr(cls, "apply")):
            member = None if name in fields else getattr(cls, name, None)
            _add(names, f"{path}.{name}", member, (*outer, cls))


def _defined_in(module):
    return [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__
    ]


def _returned_class(function):
    """A class of ours that has no public name, such as a stream's."""
    returned = getattr(function, "__annotations__", {}).get("return")
    if isinstance(returned, str):
        returned = getattr(inspect.unwrap(function), "__globals__", {}).get(returned)
    is_class = isinstance(returned, type) and not typing.get_origin(returned)
    is_ours = is_class and returned.__module__.startswith("liquidjax")
    return returned if is_ours and returned not in _public_classes() else None


@functools.cache
def _public_classes():
    values = [getattr(liquidjax, name) for name in liquidjax.__all__]
    packages = [value for value in values if isinstance(value, types.ModuleType)]
    values += [getattr(package, name) for package in packages for name in package.__all__]
    return [value for value in values if isinstance(value, type)]


def _parameters(value):
    if not callable(value) or (isinstance(value, type) and issubclass(value, BaseException)):
        return None
    parameters = inspect.signature(value).parameters.values()
    return [
        " ".join([p.kind.name.lower(), p.name, *([] if p.default is p.empty else [_shown(p)])])
        for p in parameters
        if p.name not in _ADDED_BY_FLAX or not hasattr(value, "apply")
    ]


def _shown(parameter):
    try:
        return json.dumps(parameter.default)
    except TypeError:
        return "..."


def _flags(command, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from _flags(f"{command} {name}", inner)
            continue
        default = None if action.default is argparse.SUPPRESS else action.default
        for flag in action.option_strings or [action.metavar]:
            form = {"required": action.required, "nargs": action.nargs, "default": default}
            yield f"{command} {flag}", form | {"choices": action.choices}


if __name__ == "__main__":
    sections = (
        f'"{name}": {{\n' + ",\n".join(json.dumps({k: v})[1:-1] for k, v in rows.items()) + "\n}"
        for name, rows in interface().items()
    )
    print("{\n" + ",\n".join(sections) + "\n}")
