"""Answers the imports of ``chain_trainer`` and of its modules.

If the name ``trainer`` leads to our package, they are the same modules. If it leads to the user's, our files
are loaded under the second name, each with an ``import`` statement of its own that reads ``trainer`` as that
name. The user's imports are never changed.
"""

import builtins
import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

_FIRST_NAME = "trainer"
_SECOND_NAME = __name__.partition(".")[0]
_INIT_FILE = Path(__file__).resolve().parents[1] / _FIRST_NAME / "__init__.py"


def install(name: str) -> ModuleType:
    """Returns the package that ``name`` stands for, and makes its modules importable under that name."""
    if not _first_name_is_taken():
        sys.meta_path.insert(0, _SameModules())
        return import_module(_FIRST_NAME)
    sys.meta_path.insert(0, _RenamedModules())
    loader = _RenamingLoader(name, str(_INIT_FILE))
    spec = spec_from_file_location(name, _INIT_FILE, loader=loader)
    assert spec is not None
    package = sys.modules[name] = module_from_spec(spec)
    loader.exec_module(package)
    return package


def _first_name_is_taken() -> bool:
    if _FIRST_NAME in sys.modules:
        file = getattr(sys.modules[_FIRST_NAME], "__file__", None)
    else:
        file = getattr(find_spec(_FIRST_NAME), "origin", None)
    return file is None or Path(file).resolve() != _INIT_FILE


class _SameModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, dot, rest = name.partition(".")
        if package != _SECOND_NAME or not dot or find_spec(f"{_FIRST_NAME}.{rest}") is None:
            return None
        return ModuleSpec(name, self, loader_state=f"{_FIRST_NAME}.{rest}")

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = import_module(module.__spec__.loader_state)


class _RenamedModules(MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{_SECOND_NAME}.") else None
        if spec is not None and spec.origin is not None:
            spec.loader = _RenamingLoader(name, spec.origin)
        return spec


class _RenamingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import_renamed}
        super().exec_module(module)


def _import_renamed(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> ModuleType:
    package, dot, rest = name.partition(".")
    if package == _FIRST_NAME and level == 0:
        name = f"{_SECOND_NAME}{dot}{rest}"
    return builtins.__import__(name, globals, locals, fromlist, level)
