"""Loads the agent's modules from standard input, so that it works even when the disk is full."""

from __future__ import annotations

import json
import sys
import zlib
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class Modules:
    """An import finder and loader, which compiles a module only once it is imported."""

    def __init__(self, sources: dict[str, str]) -> None:
        self._sources = {f"worker.{name}": source for name, source in sources.items()}

    def find_spec(self: Any, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in self._sources else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def get_source(self, name: str) -> str:
        return self._sources[name]

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self._sources[module.__name__], f"{module.__name__}.py", "exec"), vars(module))


if __name__ == "__main__":
    package = sys.modules["worker"] = ModuleType("worker")
    package.__path__ = []
    packed = sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))
    sys.meta_path.insert(0, Modules(json.loads(zlib.decompress(packed))))
    import_module("worker.agent").serve(int(sys.argv[-1]))
