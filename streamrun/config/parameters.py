"""Puts the values of `parameters` where `$name` or `${name}` stands."""

import re
from typing import Any

from streamrun.config.tree import Items, Map, Text, merge
from streamrun.config.yaml_text import check_size
from streamrun.errors import Mistake, Problem, Problems, suggest

_USE = re.compile(r"\$(?:\$|([A-Za-z_]\w*)|\{([^}]*)\})")


class Substitution:
    """Remembers which parameters were `used`, and bounds how far they may blow up a config."""

    def __init__(self, parameters: Map, problems: Problems) -> None:
        self.parameters, self.problems = parameters, problems
        self.used: set[str] = set()
        self._size = 0

    def apply(self, tree: Any, within: tuple[str, ...] = (), depth: int = 0) -> Any:
        """The tree with values in place of names. `within` holds the parameters whose values are being expanded."""
        if tree is None:
            return None
        self._count(1, depth, tree)
        if isinstance(tree, Items):
            return Items((self.apply(item, within, depth + 1) for item in tree), tree.origin)
        if isinstance(tree, Map):
            result = tree.having((key, self.apply(value, within, depth + 1)) for key, value in tree.items())
            return merge(self.apply(tree.short_form, within, depth + 1), result)
        first = _USE.match(tree)
        if first and first.end() == len(tree) and tree != "$$":
            return self._value(first, tree, within, depth)
        return self._interpolated(tree, within, depth)

    def _interpolated(self, text: Text, within: tuple[str, ...], depth: int) -> Text:
        """Text that has parameters inside it. Where one begins it, a relative path starts from that one's folder."""
        folder = text.origin.folder

        def replacement(use: re.Match[str]) -> str:
            nonlocal folder
            if use[0] == "$$":
                return "$"
            value = self._value(use, text, within, depth)
            if not isinstance(value, Text):
                message = f"{use[0]} stands inside text, so it must be text or a number."
                raise Mistake(Problem(message, text.origin.place))
            self._count(len(value) // 64, depth, text)
            if use.start() == 0:
                folder = value.origin.folder
            return value

        replaced = _USE.sub(replacement, text)
        return Text(replaced, text.origin._replace(folder=folder), text.quoted)

    def _value(self, use: re.Match[str], text: Text, within: tuple[str, ...], depth: int) -> Any:
        name = use[1] or use[2]
        if name in within:
            raise Mistake(Problem(f"parameters form a cycle: {' -> '.join([*within, name])}.", text.origin.place))
        if name not in self.parameters:
            hint = suggest(name, self.parameters) or " Write $$ for a dollar sign."
            self.problems.add(f"no parameter is named '{name}'.{hint}", text.origin.place)
            return Text(use[0], text.origin)
        self.used.add(name)
        return self.apply(self.parameters[name], (*within, name), depth + 1)

    def _count(self, size: int, depth: int, tree: Any) -> None:
        self._size += size
        check_size(self._size, depth, tree.origin)
