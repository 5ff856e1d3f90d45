"""`training.optimizer` and `training.schedule`: torch's class or a user's own, by name, with typed arguments."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

from streamrun.config.experiment import Experiment
from streamrun.config.signature import Parameters, constructor_arguments
from streamrun.config.tree import Map, Text, place_of
from streamrun.errors import Mistake, Problem, suggest
from streamrun.plugins import Catalog


@dataclass
class Choice:
    name: str
    target: type
    parameters: Parameters
    options: dict[str, Any]

    def saved(self) -> dict[str, Any]:
        return {"type": self.name, **self.parameters.saved(self.options)}


def written(experiment: Experiment, key: str) -> Map:
    """The entry as a map, also where it is just a name."""
    training = experiment.tree.get("training")
    entry = training.get(key) if isinstance(training, Map) else None
    if isinstance(entry, Map):
        return entry if entry.short_form is None else entry.having([("type", entry.short_form), *entry.items()])
    return Map([] if entry is None else [("type", entry)], getattr(entry, "origin", experiment.tree.origin))


def classes_in(module: ModuleType, base: type) -> dict[str, type]:
    found = {name: value for name, value in vars(module).items() if isinstance(value, type) and issubclass(value, base)}
    return {name.lower(): value for name, value in found.items() if value is not base and not name.startswith("_")}


def find(
    tree: Map, key: str, known: dict[str, type], base: type, catalog: Catalog, default: str = ""
) -> tuple[str, type]:
    name = tree.get("type", default)
    try:
        if not isinstance(name, Text | str) or not name:
            raise Mistake(f"needs a name, one of: {', '.join(known)}.")
        spelling = name.lower().replace("_", "")
        if target := known.get(spelling) or known.get(f"{spelling}lr"):
            return str(name), target
        if "." not in name:
            raise Mistake(f"no {key} is named '{name}'.{suggest(name, known)}")
        target = catalog.find(name)
        if not (isinstance(target, type) and issubclass(target, base)):
            raise Mistake(f"'{name}' is not a subclass of {base.__name__}.")
        return str(name), target
    except Mistake as mistake:
        raise Mistake(Problem(str(mistake), place_of(tree, "type"), f"training.{key}.type")) from None


def parameters_of(name: str, target: type, set_by_engine: tuple[str, ...]) -> Parameters:
    """All named arguments but the first, which is the weights or the optimizer."""
    return Parameters(name, [a for a in constructor_arguments(target)[1:] if a.name not in set_by_engine])
