"""Run a function right after someone else has imported a module."""

import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[], object], in_forks: bool = False) -> None:
    """The action runs once, by default in this process only. Its failure is not the import's."""
    watcher = _Watcher(name, action, None if in_forks else os.getpid())
    if name in sys.modules:
        watcher.act()
    else:
        sys.meta_path.insert(0, watcher)


class _Watcher:
    def __init__(self, name: str, action: Callable[[], object], pid: int | None) -> None:
        self._name, self._action, self._pid = name, action, pid
        self._searching = self._done = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # It stays on sys.meta_path, which another thread may be walking.
        if name != self._name or self._searching or self._done:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            spec.loader = _Loader(spec, self.act)  # type: ignore[assignment]
        return spec

    def act(self) -> None:
        done, self._done = self._done, True
        try:
            if not done and self._pid in (None, os.getpid()):
                self._action()
        except Exception as error:
            print(f"failslow: {self._name} is not hooked: {error!r}", file=sys.stderr)


class _Loader:
    """Stands in until the module runs, which then sees only its real loader."""

    def __init__(self, spec: ModuleSpec, loaded: Callable[[], None]) -> None:
        self._spec, self._loaded = spec, loaded
        self._real: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._real
        self._real.exec_module(module)
        # Python does this only afterwards, and the action may reach the module by its parent.
        parent, _, child = self._spec.name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, sys.modules[self._spec.name])
        self._loaded()
