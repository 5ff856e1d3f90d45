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
    if entry is None:
        return Map([], experiment.tree.origin)
    if not isinstance(entry, Map):
        return Map([("type", entry)], getattr(entry, "origin", experiment.tree.origin))
    if entry.short_form is None:
        return entry
    return entry.having([("type", entry.short_form), *entry.items()])


def classes_in(module: ModuleType, base: type) -> dict[str, type]:
    """A module's public subclasses of `base`, by their names in lower case."""
    classes = {}
    for name, value in vars(module).items():
        is_subclass = isinstance(value, type) and issubclass(value, base) and value is not base
        if is_subclass and not name.startswith("_"):
            classes[name.lower()] = value
    return classes


def find(
    tree: Map, key: str, known: dict[str, type], base: type, catalog: Catalog, default: str = ""
) -> tuple[str, type]:
    name = tree.get("type", default)
    try:
        if not isinstance(name, Text | str) or not name:
            raise Mistake(f"needs a name, one of: {', '.join(known)}.")
        spelling = name.lower().replace("_", "")
        target = known.get(spelling) or known.get(f"{spelling}lr")
        if target:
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
    arguments = constructor_arguments(target)[1:]
    return Parameters(name, [argument for argument in arguments if argument.name not in set_by_engine])
