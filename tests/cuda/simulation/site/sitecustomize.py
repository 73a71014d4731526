"""With this folder on PYTHONPATH, a new process gets the simulated runtime when it first imports CuPy."""

import importlib.util
import sys
from pathlib import Path


class _OnFirstImport:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name != "cupy":
            return None
        sys.meta_path.remove(cls)
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_simulated(module):
            execute(module)
            sys.path.append(str(Path(__file__).parents[2]))
            importlib.import_module("simulation").install()

        spec.loader.exec_module = execute_simulated
        return spec


sys.meta_path.insert(0, _OnFirstImport)
