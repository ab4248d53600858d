"""What a setting is, how its value is checked, and how settings are read from a TOML file."""

import dataclasses
import difflib
import math
import os
import tomllib
import types
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, Self, get_args, get_origin

from plait.errors import PlaitError
from plait.run.files import read_text
from plait.run.settings.trl_names import TRL_NAMES

URL = "URL"  # among a setting's choices, it stands for any
FUNCTION = "FILE.py:FUNC"  # likewise
KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}


@dataclass(frozen=True)
class Setting:
    """One field of `Settings`: what it means, and which values it takes."""

    name: str
    kind: type
    default: Any
    help: str
    metavar: str | None = None
    least: float | None = None
    above: float | None = None
    most: float | None = None
    choices: tuple[str, ...] = ()
    unset: str = "none"  # what a default of None stands for
    may_change: bool = False  # when a run is continued
    item: type = str  # of a list
    functions: bool = False  # may a list hold them, from Python?

    @property
    def option(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def placeholder(self) -> str:
        return self.metavar or "|".join(self.choices) or {int: "N", float: "X", Path: "FILE"}.get(self.kind, "")

    @property
    def shown_default(self) -> str:
        return (
            "required" if self.default is MISSING else self.unset if self.default is None else str(self.default).lower()
        )

    def check(self, value: Any, label: str) -> Any:
        """`value` as this setting's type, or an error that calls the setting `label`."""

        def require(holds: bool, wanted: str, hint: str = "") -> None:
            if not holds:
                raise PlaitError(f"{label} must be {wanted}, not {value!r}.{hint}")

        if value is None and self.default is None:
            return None
        if self.kind is list:
            items = value if isinstance(value, list | tuple) else [value]
            require(bool(items), f"{KINDS[self.item]} or a list of {'texts' if self.item is str else 'numbers'}")
            return [self._check_item(item, label) for item in items]
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        accepted = {float: (int, float), Path: (str,)}.get(self.kind, (self.kind,))
        require(isinstance(value, accepted) and isinstance(value, bool) == (self.kind is bool), KINDS[self.kind])
        if isinstance(value, str):
            require(bool(value) and "\0" not in value, KINDS[self.kind])
            chosen = not self.choices or _choice(value) in self.choices
            require(chosen, " or ".join(self.choices), suggest(value, self.choices))
            return Path(os.path.expanduser(value)) if self.kind is Path else value  # noqa: PTH111 (Path's can raise)
        require(-math.inf < value < math.inf, "finite")
        require(self.least is None or value >= self.least, f"at least {self.least}")
        require(self.above is None or value > self.above, f"above {self.above}")
        require(self.most is None or value <= self.most, f"at most {self.most}")
        return self.kind(value)

    def _check_item(self, item: Any, label: str) -> Any:
        if self.functions and callable(item):
            return item
        if isinstance(item, str):  # as the command line gives every item
            with suppress(ValueError):
                item = self.item(item)
        return dataclasses.replace(self, kind=self.item, default=MISSING).check(item, label)


def declare(help: str, default: Any = MISSING, **rules: Any) -> Any:
    return dataclasses.field(default=default, metadata={"help": help, **rules})


@dataclass(frozen=True, kw_only=True)
class Declared:
    """Settings whose fields are all made by `declare`."""

    def __post_init__(self) -> None:
        for setting in self.declared():
            object.__setattr__(self, setting.name, setting.check(getattr(self, setting.name), setting.option))

    @classmethod
    def declared(cls) -> list[Setting]:
        """The settings, the required ones first."""
        fields = sorted(dataclasses.fields(cls), key=lambda field: field.default is not MISSING)
        return [Setting(field.name, _kind(field.type), field.default, **field.metadata) for field in fields]

    @classmethod
    def in_files(cls) -> list[Setting]:
        """Those that a TOML file may hold."""
        return cls.declared()

    @classmethod
    def load(cls, config: str | Path | None = None, **overrides: Any) -> Self:
        """The settings in the TOML file `config`, with `overrides` on top."""
        names = {setting.name for setting in cls.declared()}
        stored = _read_toml(Path(config), cls.in_files()) if config else {}
        values = {name: value for name, value in stored.items() if name in names} | overrides
        if missing := [s.option for s in cls.declared() if s.default is MISSING and s.name not in values]:
            raise PlaitError(f"Missing {', '.join(missing)}. Give each as an option, or in a --config file.")
        return cls(**values)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, if one is near."""
    near = difflib.get_close_matches(word.lower(), list(known))
    near.sort(key=lambda match: sorted(match) != sorted(word.lower()))  # swapped letters are the likeliest slip
    return "".join(f" Did you mean {match}?" for match in near[:1])


def _choice(value: str) -> str:
    """The one of a setting's choices that `value` would be."""
    file, _, name = value.rpartition(":")
    if file.endswith(".py") and name.isidentifier():
        return FUNCTION
    return URL if value.lower().startswith(("http://", "https://")) else value.lower() if value == URL else value


def _kind(annotation: Any) -> type:
    return (
        _kind(get_args(annotation)[0])
        if isinstance(annotation, types.UnionType)
        else get_origin(annotation) or annotation
    )


def _read_toml(path: Path, known: list[Setting]) -> Mapping[str, Any]:
    try:
        values = tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise PlaitError(f"{path} is not valid TOML: {error}") from None
    declared = {setting.name: setting for setting in known}
    for key, value in values.items():
        if key not in declared:
            hint = " Settings stand at the top of the file, in no [table]." if isinstance(value, dict) else ""
            raise PlaitError(f"{path}: unknown setting {key!r}.{hint or suggest(TRL_NAMES.get(key, key), declared)}")
    return {key: declared[key].check(value, f"{path}: {key}") for key, value in values.items()}
