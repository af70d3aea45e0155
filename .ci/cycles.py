#!/usr/bin/env python3
"""Fails if modules of one crate import each other in a circle.

A name that a `mod.rs` or `lib.rs` re-exports counts as an import of the module that defines it.
"""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Name = tuple[str, ...]

CRATES = ["store", "options", "backend", "job", "runner", "pool", "submit", "cli"]
USE = re.compile(r"(?m)^\s*(pub(?:\(\w+\))? )?use ([\w\s:{},*$#]+);")


def expand(tree: str) -> Iterator[Name]:
    """The paths that a `use` names: `a::{b, c}` gives `a::b` and `a::c`."""
    prefixes: list[Name] = [()]
    for text, mark in re.findall(r"([^{},]*)([{},]|$)", re.sub(r" as \w+", "", tree)):
        path = prefixes[-1] + tuple(re.findall(r"\w+", text))
        if mark == "{":
            prefixes.append(path)
        elif text.strip():
            yield tuple(word for word in path if word != "self")
        if mark == "}":
            prefixes.pop()


def imports(source: Path) -> dict[Name, set[Name]]:
    """Each module of a crate, and the others that it imports."""
    texts: dict[Name, str] = {}
    for file in source.rglob("*.rs"):
        parts = file.relative_to(source).with_suffix("").parts
        text = re.split(r"#\[cfg\(test\)\]\n.*mod \w+ \{", file.read_text())[0]
        module = tuple(part for part in parts if part not in ("mod", "lib", "main"))
        texts[module] = re.sub(r"(?m)^\s*//.*", "", text)

    def absolute(module: Name, path: Name) -> Name | None:
        if path[0] in ("crate", "super"):
            return (module[:-1] if path[0] == "super" else ()) + path[1:]
        return module + path if (*module, path[0]) in texts else None

    exports: dict[Name, Name] = {}
    used: dict[Name, list[Name]] = {module: [] for module in texts}
    for module, text in texts.items():
        inline = re.findall(r"(?<![$\w])(?:crate|super)(?:::\w+)+", USE.sub("", text))
        for public, tree in USE.findall(text) + [("", path) for path in inline]:
            for path in expand(tree):
                target = absolute(module, path)
                if target is None:
                    continue
                if public:
                    exports[(*module, path[-1])] = target
                else:
                    used[module].append(target)

    def home(path: Name) -> Name:
        module = max((path[:n] for n in range(len(path) + 1) if path[:n] in texts), key=len)
        name = path[: len(module) + 1]
        return home(exports[name]) if name in exports and name != module else module

    return {module: set(map(home, paths)) - {module} for module, paths in used.items()}


def main() -> int:
    status = 0
    for crate in CRATES:
        try:
            TopologicalSorter(imports(Path(__file__).parent.parent / crate / "src")).prepare()
        except CycleError as error:
            circle = " -> ".join("::".join(name) or "crate" for name in reversed(error.args[1]))
            print(f"{crate} has a circle of imports: {circle}")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
