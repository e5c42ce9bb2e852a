"""Loads the agent's modules from standard input, so that it works even when the disk is full."""

import json
import sys
from types import ModuleType

if __name__ == "__main__":
    package = sys.modules["worker"] = ModuleType("worker")
    for name, source in json.loads(sys.stdin.buffer.readline()):
        module = sys.modules[f"worker.{name}"] = ModuleType(f"worker.{name}")
        module.__package__ = "worker"
        setattr(package, name, module)
        exec(compile(source, f"{name}.py", "exec"), vars(module))
    package.agent.serve(int(sys.argv[-1]))
