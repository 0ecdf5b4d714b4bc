"""The families of formats that `fit` chooses among. Each is a module of the family's name, with a `MENU`."""

import importlib
import pkgutil

from lazyckpt.steps.quantize.fit.menu import Menu

FAMILIES = tuple(module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__))


def menu_of(family: str) -> type[Menu]:
    """Imports a family's menu. Only the one that is needed is imported, as their tables are slow to load."""
    menu: type[Menu] = importlib.import_module(f"{__name__}.{family.replace('-', '_')}").MENU
    return menu
