"""Writes the generated pages of docs/reference/ from the source. With --check, writes nothing.

It fails if a public name, argument, attribute, flag or config key lacks its description.
"""

import argparse
import collections
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))  # This checkout, whichever one is installed.

import liquidjax  # noqa: E402
from liquidjax import config  # noqa: E402
from liquidjax.cli.parser import build_parser  # noqa: E402
from liquidjax.hyperparameters import HYPERPARAMETERS  # noqa: E402

FOLDER = ROOT / "docs/reference"
NOTICE = "<!-- Written by scripts/reference.py. Change the source, and run that. -->"

# Members of public classes that only the library itself uses, and that may change.
INTERNAL = {
    "Base": ("leaves", "differences"),
    "CfC": ("deterministic", "rngs"),
    "CfCCell": ("rngs",),
    "Forecaster": ("__init__",),
    "Model": ("stored", "from_stored", "encoding", "matched", "prescaled", "outputs_for"),
    "MonitorOptions": ("logbook", "tracker"),
    "MonitorState": ("steps", "rings"),
    "Network": ("__init__", "family", "scan", "time_constant", "encoding"),
    "PeftAdapter": ("config", "replacements"),
    "Race": ("__init__",),
    "Rows": ("of",),
    "Scorecard": ("without_verdict",),
    "Sensitivity": ("__init__",),
    "Stream": ("__init__",),
    "Sequences": (
        *("arrays", "schema", "loss", "is_one_series"),
        *("shuffled_by_class", "with_arrays", "without_blanks", "matched", "shaped"),
    ),
    "Scaling": ("needs_float64", "standardized", "restored", "of_inputs", "of_targets"),
    "Universe": (
        *("market", "means", "longest", "symbol", "also"),
        *("of", "until", "recent", "changed", "row_of", "each"),
    ),
    "Trial": (
        *("__init__", "sensitivity", "family", "work"),
        *("optimizer", "loss", "output_weights", "metric", "encoding"),
        *("require_model", "with_weights"),
    ),
}

# Records that the reference's pages of formats describe, key by key.
RECORDS = {"TrialRecord": "run-folder.md#a-trial"}

faults: list[str] = []


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(c.split()).replace("|", r"\|") for c in cells) + " |"

    body = list(map(line, rows))
    return "\n".join([line(header), "|---" * len(header) + "|", *body]) if body else ""


def ticked(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def anchor(title: str) -> str:
    return "#" + re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")


def page(title: str, *parts: str) -> str:
    return "\n\n".join(filter(None, [NOTICE, f"# {title}", *parts])) + "\n"


class Described:
    """What the docstrings of some objects say, such as a class's and its constructor's."""

    def __init__(self, *objects: Any) -> None:
        self.prose: list[str] = []
        self.returns = self.example = ""
        self.rows: dict[str, list[tuple[list[str], str]]] = collections.defaultdict(list)
        for docstring in filter(None, (each.docstring for each in objects)):
            for section in docstring.parse("google", warnings=False, returns_multiple_items=False):
                if (kind := section.kind.value) == "text":
                    self.prose.append(section.value)
                elif kind == "returns":
                    self.returns = section.value[0].description
                elif kind == "examples":
                    self.example = f"```pycon\n{section.value[0][1]}\n```"
                elif kind in ("parameters", "attributes"):
                    self.rows[kind] += [(self._names(i), i.description) for i in section.value]
                else:
                    faults.append(f"{objects[0].path} has a section that is not shown: {kind}.")
        if not self.prose:
            faults.append(f"{objects[0].path} has no docstring.")

    @staticmethod
    def _names(item: Any) -> list[str]:
        """A row may describe several. Among attributes, griffe takes `b` in `a, b:` for a type."""
        text = f"{item.name} {item.annotation}" if item.name.endswith(",") else item.name
        return re.findall(r"\w+", text)

    @property
    def names(self) -> set[str]:
        return {name for rows in self.rows.values() for names, _ in rows for name in names}

    @property
    def arguments(self) -> str:
        rows = ((ticked(names), meaning) for names, meaning in self.rows["parameters"])
        return table(("Argument", "Is"), rows)


class Api:
    """A page for each package with an `__all__`, with the classes that its names give back."""

    def __init__(self) -> None:
        top = griffe.load("liquidjax", search_paths=[ROOT], try_relative_path=False)
        self._collection = top.modules_collection
        packages = [top, *(top[name] for name in sorted(top.modules) if top[name].exports)]
        self.pages = {package: dict(self._exports(package)) for package in packages}
        self._titles = {
            found: (package, f"class {name}" if found.is_class else name)
            for package, names in self.pages.items()
            for name, found in names.items()
        }
        self._exported = set(self._titles)
        waiting = list(self._titles)
        while waiting:
            for cls in self._results(giver := waiting.pop(0)):
                if cls not in self._titles:
                    homes = (p for p in packages[1:] if cls.path.startswith(p.path))
                    home = next(homes, self._titles[giver][0])
                    self.pages[home][cls.name] = cls
                    self._titles[cls] = home, f"class {cls.name}"
                    waiting.append(cls)

    def _exports(self, package: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
        if package.parent is None:  # Its names load lazily, so the source does not show them.
            values = {name: getattr(liquidjax, name) for name in liquidjax.__all__}
            paths = {n: f"{v.__module__}.{n}" for n, v in values.items() if callable(v)}
        else:
            paths = {str(name): f"{package.path}.{name}" for name in package.exports}
        for name in sorted(paths, key=lambda name: (name.lower(), name)):
            if (found := self._find(paths[name])).is_module:
                yield from self._exports(found, f"{name}.")
            else:
                yield prefix + name, found

    def _find(self, path: str) -> Any:
        """The definition at the end of any imports, or None if it is another library's."""
        try:
            found = self._collection[path]
            return found.final_target if found.is_alias else found
        except (KeyError, griffe.AliasResolutionError):
            return None

    def _mentioned(self, *expressions: Any) -> Iterator[Any]:
        """Our own definitions that some annotations or defaults name."""
        for expression in expressions:
            for part in expression.iterate() if isinstance(expression, griffe.Expr) else ():
                if isinstance(part, griffe.ExprName) and (ours := self._find(part.canonical_path)):
                    yield ours

    def _members(self, cls: Any) -> dict[str, Any]:
        return {
            name: member.final_target if member.is_alias else member
            for name, member in (cls.members | cls.inherited_members).items()
            if not name.startswith("_") or name in ("__init__", "__call__")
            if name not in INTERNAL.get(cls.name, ())
        }

    def _results(self, found: Any) -> Iterator[Any]:
        for member in self._members(found).values() if found.is_class else [found]:
            named = self._mentioned(member.annotation)
            yield from (cls for cls in named if cls.is_class and cls.name not in RECORDS)

    def _link(self, found: Any, package: Any) -> str:
        home, title = self._titles[found]
        file = "" if home is package else f"{home.name}.md"
        return f"[`{title.removeprefix('class ')}`]({file}{anchor(title)})"

    def write(self, package: Any) -> str:
        self._package, self._shown = package, []
        names = self.pages[package]
        summaries = (
            (self._link(found, package), found.docstring.value.split("\n\n")[0])
            for found in names.values()
            if found in self._exported and found.docstring
        )
        parts = [package.docstring.value, table(("Name", "Is"), summaries)]
        for name, found in names.items():
            parts.append(f"## {self._titles[found][1]}")
            if found.is_class:
                parts += self._class(f"{package.name}.{name}", found)
            elif found.is_function:
                parts += self._function(f"{package.name}.{name}", found)
            else:
                parts += Described(found).prose
        return page(f"`{package.path}`", *parts, *self._aliases())

    def _class(self, name: str, cls: Any) -> Iterator[str]:
        members = self._members(cls)
        init = members.pop("__init__", None)
        fields = {n: member for n, member in members.items() if member.is_attribute}
        text, parameters = Described(cls, *filter(None, [init])), []
        is_made_by_users = cls in self._exported and "__init__" not in INTERNAL.get(cls.name, ())
        if is_made_by_users and init is not None:
            parameters = list(init.parameters)[1:]
        elif is_made_by_users and "abc.ABC" in map(str, cls.bases):
            text.prose.append("Write a subclass of it.")
        elif is_made_by_users:  # Flax Linen makes a constructor of the fields.
            parameters = [
                griffe.Parameter(n, annotation=field.annotation, default=field.value)
                for n, field in fields.items()
                if not field.docstring
            ]
        if parameters:
            yield self._signature(name, parameters, None)
        yield from text.prose
        given = {parameter.name for parameter in parameters}
        own = [([n], f.docstring.value) for n, f in fields.items() if f.docstring]
        self._compare(cls, given | {n for n in fields if not fields[n].docstring}, text.names)
        yield text.arguments
        rows = []
        for names, meaning in text.rows["attributes"] + own:
            if names[0] in fields:
                # The signature has the types of those that it takes.
                kinds = [kind for n in names if n not in given and (kind := fields[n].annotation)]
                self._shown += kinds
                types = ticked(dict.fromkeys(map(quoted, kinds)))
                rows.append((f"{ticked(names)}: {types}" if types else ticked(names), meaning))
        yield table(("Attribute", "Is"), rows)
        for method in (member for member in members.values() if member.is_function):
            title = f"{name.partition('.')[2]}.{method.name}"
            yield f"### `{title}`"
            yield from self._function(title, method, is_method=True)

    def _function(self, name: str, function: Any, is_method: bool = False) -> Iterator[str]:
        text, parameters = Described(function), list(function.parameters)[is_method:]
        yield self._signature(name, parameters, function.returns)
        yield from text.prose
        wanted, prose = {parameter.name for parameter in parameters}, " ".join(text.prose)
        # A short docstring may name its arguments in its sentences, in place of a list.
        self._compare(function, wanted, text.names or wanted & set(re.findall(r"`(\w+)`", prose)))
        yield text.arguments
        links = [self._link(cls, self._package) for cls in dict.fromkeys(self._results(function))]
        if text.returns:
            yield f"**Returns:** {text.returns}" + "".join(f" See {link}." for link in links)
        elif re.search(r"\b[Rr]eturns\b", prose):
            yield " ".join(f"See {link}." for link in links)
        elif str(function.returns) != "None":
            faults.append(f"{function.path} does not say what it returns.")
        yield text.example

    def _compare(self, found: Any, wanted: set[str], described: set[str]) -> None:
        unknown = described - wanted - set(found.all_members)
        faults.extend(f"{found.path} does not describe {n}." for n in sorted(wanted - described))
        faults.extend(f"{found.path} describes {n}, which it lacks." for n in sorted(unknown))

    def _signature(self, name: str, parameters: Sequence[Any], returns: Any) -> str:
        kinds, parts = griffe.ParameterKind, []
        for parameter in parameters:
            stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(parameter.kind, "")
            if parameter.kind is kinds.keyword_only and not any(p[0] == "*" for p in parts):
                parts.append("*")
            default = "" if stars or parameter.default is None else f" = {parameter.default}"
            parts.append(f"{stars}{parameter.name}: {parameter.annotation}{default}")
            self._shown += parameter.annotation, parameter.default
        self._shown.append(returns)
        end = ")" if returns is None else f") -> {returns}"
        if len(code := f"{name}({', '.join(parts)}{end}") > 88:
            code = f"{name}(\n" + "".join(f"    {part},\n" for part in parts) + end
        return f"```python\n{quoted(code)}\n```"

    def _aliases(self) -> list[str]:
        """Spells out the type aliases and constants that the page's signatures name."""
        found, waiting = {}, list(self._mentioned(*self._shown))
        while waiting:
            if (alias := waiting.pop()).is_attribute and alias not in found:
                found[alias] = f"`{alias.name}`", f"`{quoted(alias.value)}`"
                waiting += self._mentioned(alias.value)
            elif alias.name in RECORDS:
                found[alias] = f"`{alias.name}`", f"[A dictionary]({RECORDS[alias.name]})"
        rows = table(("Name", "Stands for"), sorted(set(found.values())))
        return ["## Names in the signatures", rows] if rows else []


def quoted(code: Any) -> str:
    return str(code).replace("'", '"')


def commands(parser: argparse.ArgumentParser) -> Iterator[argparse.ArgumentParser]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for inner in action.choices.values():
                yield from list(commands(inner)) or [inner]


def flag_rows(actions: Sequence[argparse.Action]) -> list[tuple[str, str]]:
    faults.extend(f"The flag {action.dest} has no help." for action in actions if not action.help)
    return [(f"`{usage(action)}`", capitalized(action.help or "")) for action in actions]


def own_actions(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    """Those outside any titled group."""
    positional, optional, *_ = parser._action_groups
    return [a for a in positional._group_actions + optional._group_actions if a.dest != "help"]


def synopsis(parser: argparse.ArgumentParser) -> str:
    words = (
        usage(a) if a.required or not a.option_strings else f"[{usage(a)}]"
        for a in own_actions(parser)
    )
    return f"```text\n{' '.join([parser.prog, *words])}\n```"


def usage(action: argparse.Action) -> str:
    value = str(action.metavar or "|".join(action.choices or [action.dest.upper()]))
    value = {0: "", "?": f"[{value}]", "+": f"{value} …"}.get(action.nargs, value)
    return " ".join([*action.option_strings, value]).strip()


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def commands_page() -> str:
    """From the parser's own rows, since its text depends on the terminal and on Python."""
    parsers = {parser.prog.partition(" ")[2]: parser for parser in commands(build_parser())}
    header, parts = ("Argument", "Is"), []
    uses = collections.Counter(row for p in parsers.values() for row in flag_rows(own_actions(p)))
    common = [row for row, count in uses.items() if count > 2]
    shared = {"## Common arguments": table(header, common)}
    for name, parser in parsers.items():
        own = [row for row in flag_rows(own_actions(parser)) if row not in common]
        parts += [f"## {name}", synopsis(parser), parser.description, table(header, own)]
        links = []
        for group in parser._action_groups[2:]:
            rows, title = table(header, flag_rows(group._group_actions)), capitalized(group.title)
            if sum(g.title == group.title for p in parsers.values() for g in p._action_groups) > 1:
                shared[f"## {title}"] = rows
                links.append(f"[{group.title}]({anchor(title)})")
            else:
                parts += [f"{title}:", rows]
        parts.append(f"More flags: {'; '.join(links)}." if links else "")
    return page(
        "Commands",
        "Results go to standard output, and progress and warnings to standard error. The exit\n"
        "status is 2 for a problem that you can mend, with a line that names it, and 130 after\n"
        "Ctrl-C. Every command takes `--help`, and `liquidjax --version` prints the version. A\n"
        "command that takes `--config` also takes [any key](config.md) as `--config.KEY=VALUE`.\n"
        "The arguments that many commands share are [described once](#common-arguments).",
        table(
            ("Command", "Does"),
            ((f"[`{n}`]({anchor(n)})", p.description) for n, p in parsers.items()),
        ),
        *parts,
        *(part for pair in shared.items() for part in pair),
    )


def limits(row: config.Key) -> str:
    def number(value: float) -> str:
        if value < 2**20:
            return f"{value:,}"
        return "2" + str(int(value).bit_length() - 1).translate(
            str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")
        )

    signs, given = {"at_least": "≥", "above": ">", "below": "<"}, row.limits or {}
    return ", ".join(f"{sign} {number(given[k])}" for k, sign in signs.items() if k in given)


def config_page() -> str:
    """The page as it is, with a new table between each `<!-- keys: SECTIONS -->` and its end."""
    left = dict(config.KEYS)

    def fill(match: re.Match) -> str:
        keys = [key for key in left if key.partition(".")[0] in match[1].split()]
        rows = {key: left.pop(key) for key in keys}
        if "space" in match[1].split():  # A hyperparameter's two keys share a row.
            header = "Name", "`space`", "Scale", "`hyperparameters`", "Limits", "Meaning"
            cells = [
                (
                    f"`{name}`",
                    f"`{rows[f'space.{name}'].default_text}`",
                    own.scale,
                    f"`{row.default_text}`",
                    limits(row),
                    row.meaning,
                )
                for name, own in HYPERPARAMETERS.items()
                if (row := rows.get(f"hyperparameters.{name}"))
            ]
        else:
            header = "Key", "Default", "Limits", "Meaning"
            cells = [
                (
                    f"`{key}`",
                    f"`{row.default_text}`".replace("`unset`", "unset"),
                    limits(row),
                    row.meaning,
                )
                for key, row in rows.items()
            ]
        return f"<!-- keys: {match[1]} -->\n{table(header, cells)}\n<!-- end -->"

    text = (FOLDER / "config.md").read_text(encoding="utf-8")
    text = re.sub(r"<!-- keys: (.*?) -->.*?<!-- end -->", fill, text, flags=re.S)
    faults.extend(f"config.md has no `<!-- keys: ... -->` for {key}." for key in left)
    faults.extend(f"The key {key} has no help." for key, row in config.KEYS.items() if not row.help)
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if a page is out of date")
    only_checks, api = parser.parse_args().check, Api()
    pages = {package.name: api.write(package) for package in api.pages}
    for name, text in (pages | {"commands": commands_page(), "config": config_page()}).items():
        path = FOLDER / f"{name}.md"
        if not only_checks:
            path.write_text(text, encoding="utf-8", newline="\n")
        elif not path.exists() or path.read_text(encoding="utf-8") != text:
            faults.append(f"{path.relative_to(ROOT)} is out of date. Run scripts/reference.py.")
    sys.exit("\n".join(dict.fromkeys(faults)) or None)


if __name__ == "__main__":
    main()
