"""A config's key: its default, its meaning, and the check of a value for it.

A key whose choices are defined beside JAX code names them instead, and they are looked up when a
value is checked. So reading a config does not import JAX.
"""

import dataclasses
import pkgutil
import typing
from collections.abc import Collection
from typing import Any

from liquidjax.errors import ConfigError, Limits, check_choice, check_number, unknown_name
from liquidjax.hyperparameters import Range


@dataclasses.dataclass(frozen=True)
class Key:
    """One key of a config.

    Attributes:
        default: None means that the key may be unset.
        help: What it means, for `--help-config` and the manual's reference.
        limits: Of each number.
        choices: The words that it may be, or their place under `liquidjax` as "module:NAME".
        is_free: Whether a run may be resumed under another value.
        takes_several: Whether one value may stand for a tuple of them.
    """

    default: Any
    help: str
    limits: Limits | None = None
    choices: Collection[str] | str | None = None
    is_free: bool = False
    takes_several: bool = False
    type: Any = None  # Taken from the field's annotation.

    @property
    def words(self) -> Collection[str] | None:
        """The `choices` themselves. Looking them up may import JAX."""
        if isinstance(self.choices, str):
            return pkgutil.resolve_name(f"liquidjax.{self.choices}")
        return self.choices

    @property
    def default_text(self) -> str:
        """The default, as a flag would give it."""
        if self.default is None or self.default == ():
            return "unset"
        if isinstance(self.default, tuple):
            listed = ",".join(map(str, self.default))
            return listed if isinstance(self.default[0], str) else f"({listed})"
        return str(self.default)

    @property
    def meaning(self) -> str:
        """The `help`, with any choices, as sentences."""
        sentences = [self.help]
        if self.words is not None:
            count = "Any" if typing.get_origin(self.type) is tuple else "One"
            sentences.append(f"{count} of {', '.join(f'`{word}`' for word in self.words)}")
        return ". ".join(sentences)

    def parse(self, name: str, value: Any) -> Any:
        """The value as the field's type, or an error that names the key."""
        if value is None and self.default is None:
            return None
        if self.type == Range:
            return self._parse_range(name, value)
        if typing.get_origin(self.type) is not tuple:
            return self._parse_one(name, value, self.type)
        kind = typing.get_args(self.type)[0]
        if isinstance(value, str) and kind is str:  # A flag gives a list as `a,b`.
            value = tuple(part.strip() for part in value.split(",") if part.strip())
        if not isinstance(value, tuple) and not self.takes_several:
            raise ConfigError(f"{name} must be a list of names; got {value!r}.")
        if value == () and self.takes_several:
            raise ConfigError(f"{name} is empty. Give one value, or several to choose from.")
        values = value if isinstance(value, tuple) else (value,)
        return tuple(dict.fromkeys(self._parse_one(name, each, kind) for each in values))

    def _parse_one(self, name: str, value: Any, kind: Any) -> Any:
        if self.limits is not None:
            check_number(name, value, **self.limits)
        elif (choices := self.words) is not None:
            if self.type is not kind and value not in tuple(choices):
                raise unknown_name(f"name in {name}:", value, choices)
            check_choice(name, value, choices)
        elif not isinstance(value, kind) or value == "":
            wanted = "True or False" if kind is bool else "a name or other text"
            raise ConfigError(f"{name} must be {wanted}; got {value!r}.")
        return value

    def _parse_range(self, name: str, ends: Any) -> Range:
        if not (isinstance(ends, tuple) and len(ends) == 2):
            raise ConfigError(f"{name} must be a range, (low, high); got {ends!r}.")
        low, high = (self._parse_one(f"Each end of {name}", end, float) for end in ends)
        if low > high:
            raise ConfigError(f"{name} is an impossible range: {low} is above {high}.")
        return low, high


def key(default: Any, *given: Any, **named: Any) -> Any:
    """A field of a config's section. The arguments are `Key`'s."""
    return dataclasses.field(default=default, metadata={"key": Key(default, *given, **named)})


def free_key(*given: Any, **named: Any) -> Any:
    return key(*given, is_free=True, **named)
