"""Pickles functions, results and errors for the trip between a parent and the processes it spawned."""

import contextlib
import io
import linecache
import marshal
import os
import pickle
import sys
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle


def dumps(value: object) -> bytes:
    """Pickle `value`, along with the code of whatever a fresh process could not import."""
    with io.BytesIO() as file, contextlib.ExitStack() as registrations:
        _Pickler(file, registrations).dump(value)
        return file.getvalue()


def portable(error: BaseException) -> object:
    """Something that unpickles as `error`, or as the nearest thing to it that can travel."""
    for candidate in (error, _Rebuilt(error, error.args, vars(error)), _Rebuilt(error, (str(error),), {})):
        with contextlib.suppress(Exception):
            if str(pickle.loads(dumps(candidate))) == str(error):
                return candidate
    with contextlib.suppress(Exception):  # its text may differ only by an address
        pickle.loads(dumps(error))
        return error
    return RuntimeError(f"{type(error).__qualname__}: {error}")


class _Rebuilt:
    """Unpickles as an error without calling its `__init__`, whose parameters often differ from `args`."""

    def __init__(self, error: BaseException, args: tuple[object, ...], state: dict[str, object]) -> None:
        self._recipe = _new_error, (type(error), args), state

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


def _new_error(kind: type[BaseException], args: tuple[object, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle takes any module in `sys.modules` to be importable; one loaded from a path is not."""

    def __init__(self, file: io.BytesIO, registrations: contextlib.ExitStack) -> None:
        super().__init__(file)
        self._registrations = registrations
        self._seen = {"__main__", *cloudpickle.list_registry_pickle_by_value()}

    def reducer_override(self, value: object) -> object:
        if isinstance(value, CodeType):  # cloudpickle would drop its file's name, which tracebacks need
            return _load_code, (marshal.dumps(value), _source_without_file(value.co_filename))
        if isinstance(value, type | FunctionType) and (name := value.__module__) not in self._seen:
            self._seen.add(name)
            module = sys.modules.get(name)
            if module is not None and not _importable(module):
                cloudpickle.register_pickle_by_value(module)
                self._registrations.callback(cloudpickle.unregister_pickle_by_value, module)
        return super().reducer_override(value)


def _source_without_file(filename: str) -> list[str]:
    """The lines of such code as a notebook's cell, which only this process knows."""
    return [] if os.path.exists(filename) else linecache.getlines(filename)


def _load_code(marshalled: bytes, lines: list[str]) -> CodeType:
    code: CodeType = marshal.loads(marshalled)  # both ends run the same interpreter
    if lines:
        linecache.cache[code.co_filename] = sum(map(len, lines)), None, lines, code.co_filename
    return code


def _importable(module: ModuleType) -> bool:
    spec = getattr(module, "__spec__", None)
    if spec is None or not spec.has_location:
        return True  # built in, or made by the import of another
    if getattr(spec, "_initializing", False):
        return False  # it spawns while being imported, and would do so again in every child
    top_level = spec.name.partition(".")[0]
    return any(finder.find_spec(top_level, None) for finder in sys.meta_path)
