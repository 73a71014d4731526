"""What to pass in place of something that is no buffer. Only a call that is being refused comes here.

Nothing is converted for the user: a label, a mask or a null would be dropped, or a write would go to a copy.
Code stands in backticks, where the tests find it and run it.
"""

import dataclasses
import datetime
import numbers
import reprlib
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, MappingView, Set
from typing import Any, NamedTuple

import numpy as np

from aiocoll._buffers.libraries import imported

_BUFFERS = "pass a NumPy array, a tensor, or an object with the buffer protocol or DLPack"
_OBJECTS = "a call for objects, such as broadcast_object or allgather_object"
_MANY = "to allreduce_many or broadcast_many"
_LABELS = "whose labels would be ignored (ranks pair elements by position, so put them in one order first)"
_NO_VALUE = "whose nulls have no value"
_NOT_PLAIN = "which is not one plain array"


class _Advice(NamedTuple):
    what: str
    fix: str
    is_copy: bool = False
    """Whether the fix makes an array that may not share the memory of the original."""


def refusal(obj: object, argument: str, writable: bool, error: Exception | None = None) -> TypeError:
    """For `obj` as a buffer. `error` is why it could not export its memory, if it tried."""
    if advice := _for_library(obj, argument) or _for_python(obj, argument):
        return _worded(advice, argument, writable)
    reason = f" ({error})" if error else ""
    fix = _BUFFERS
    if obj is None:
        fix += "; where only the root knows the type and shape, use broadcast_object or broadcast_stream"
    elif isinstance(obj, str):
        fix += f". Text can go as it is to {_OBJECTS}"
        if argument.endswith("][0]"):
            fix += f". For pairs of a name and an array, pass `dict({argument.partition('[')[0]})`"
    elif hasattr(type(obj), "__array__"):
        fix = fix if error else f"pass `np.array({argument})`, which is a copy"
    else:
        fix += f", or use {_OBJECTS}"
    return TypeError(f"{argument}={reprlib.repr(obj)} cannot be used as a buffer{reason}; {fix}")


def check_container(obj: object, argument: str, writable: bool) -> None:
    """For a container that is being refused: raise instead what there is to say about its whole kind."""
    if advice := _for_library(obj, argument) or _for_record(obj, argument):
        if _MANY not in advice.fix and advice.is_copy:
            advice = advice._replace(fix=f"{advice.fix}. That is one array, so put it in a list or dict")
        raise _worded(advice, argument, writable)


def check_tree(obj: object, argument: str) -> None:
    """For a buffer that is being refused as read-only: Flax's variables pass for the arrays in them."""
    if _is_tree(obj):
        raise _worded(_as_tree(obj, argument), argument, writable=True)


def _worded(advice: _Advice, argument: str, writable: bool) -> TypeError:
    note = f". Take the result from what you pass, not from {argument}" * (writable and advice.is_copy)
    return TypeError(f"{argument} is {advice.what}; {advice.fix}{note}")


def _for_library(obj: Any, name: str) -> _Advice | None:
    for kind in type(obj).__mro__:
        if (advise := _LIBRARIES.get(kind.__module__.partition(".")[0])) and (advice := advise(obj, name)):
            return advice
    return None


def _convert(what: str, code: str) -> _Advice:
    return _Advice(what, f"pass `{code}`", is_copy=True)


def _by_column(what: str, code: str) -> _Advice:
    return _Advice(what, f"pass its columns, `{code}`, {_MANY}, or one of them to other calls", is_copy=True)


def _as_objects(what: str, code: str) -> _Advice:
    fix = f"pass `{code}` to {_OBJECTS}, with a codec= if JSON cannot hold the items"
    return _Advice(f"{what} that holds more than plain numbers", fix)


def _are_plain(conversions: Iterator[Any]) -> bool:
    try:
        return not any(array.dtype.hasobject for array in conversions)
    except Exception:  # each library has its own error for a type that NumPy lacks
        return False


def _numpy(obj: Any, name: str) -> _Advice | None:
    if not isinstance(obj, imported("numpy.ma", "MaskedArray")):
        return None
    fix = f"pass `{name}.filled(value)`, or {name}.data if the mask does not matter"
    return _Advice("a masked array, and its mask would be ignored", fix, is_copy=True)


def _pandas(obj: Any, name: str) -> _Advice | None:
    what = f"a pandas {type(obj).__name__}"
    if isinstance(obj, datetime.datetime | datetime.timedelta):
        return _Advice(what, f"pass `{name}.to_numpy()`")
    if not hasattr(type(obj), "to_numpy") or not hasattr(obj, "ndim"):
        return None
    pandas = sys.modules["pandas"]
    is_frame = isinstance(obj, pandas.DataFrame)
    if is_frame and not obj.columns.is_unique:
        return _Advice(f"{what} with several columns of one name", "rename them, and pass a dict of arrays")
    columns = [column for _, column in obj.items()] if is_frame else [obj]
    if any(column.dtype.kind not in "biufcmM" or hasattr(column.dtype, "tz") for column in columns):
        return _as_objects(what, f"{name}.to_dict('list')" if is_frame else f"{name}.tolist()")
    # In a column of NumPy's own type, what pandas calls missing is a NaN or a NaT, which is a value.
    nullable = [column for column in columns if getattr(column.dtype, "na_value", None) is pandas.NA]
    has_nulls = any(column.isna().any() for column in nullable)
    is_labelled = is_frame or isinstance(obj, pandas.Series)
    what += f", {_NO_VALUE}" * has_nulls + f", {_LABELS}" * is_labelled
    # Without the copy the array is read-only, or a write to it shows in every frame that shares it.
    if is_frame:
        # A NaN of another column is a value, so only the columns that can hold nulls are filled.
        keys = [column.name for column in nullable if column.isna().any()]
        filled = name + f".fillna(dict.fromkeys({keys}, value))" * has_nulls
        return _by_column(what, f"{{key: column.to_numpy(copy=True) for key, column in {filled}.items()}}")
    return _convert(what, name + ".fillna(value)" * has_nulls + ".to_numpy(copy=True)")


def _polars(obj: Any, name: str) -> _Advice | None:
    what = f"a polars {type(obj).__name__}"
    if isinstance(obj, imported("polars", "LazyFrame")):
        return _Advice(f"{what}, which has no data yet", f"start from `{name}.collect()`")
    is_frame = isinstance(obj, imported("polars", "DataFrame"))
    if not is_frame and not isinstance(obj, imported("polars", "Series")):
        return None
    columns = list(obj) if is_frame else [obj]
    if not _are_plain(column.clear().to_numpy() for column in columns):
        return _as_objects(what, f"{name}.to_dict(as_series=False)" if is_frame else f"{name}.to_list()")
    has_nulls = any(column.null_count() for column in columns)
    what, filled = what + f", {_NO_VALUE}" * has_nulls, name + ".fill_null(value)" * has_nulls
    if is_frame:
        return _by_column(what, f"{{column.name: column.to_numpy().copy() for column in {filled}}}")
    return _convert(what, f"{filled}.to_numpy().copy()")


def _arrow(obj: Any, name: str) -> _Advice | None:
    what = f"an Arrow {type(obj).__name__}"
    if hasattr(obj, "as_py"):
        return _Advice(what, f"pass `{name}.as_py()`" if obj.is_valid else "it is null, so pass a number")
    is_table = hasattr(obj, "column_names")
    if not is_table and not hasattr(obj, "null_count"):
        return None
    columns = obj.columns if is_table else [obj]
    if not _are_plain(np.asarray(column[:0]) for column in columns):
        return _as_objects(what, f"{name}.to_pydict()" if is_table else f"{name}.to_pylist()")
    has_nulls = any(column.null_count for column in columns)
    what, fill = what + f", {_NO_VALUE}" * has_nulls, ".fill_null(value)" * has_nulls
    # For an array of one chunk, `np.array` gives a read-only view.
    if is_table:
        code = f"{{key: np.asarray({name}[key]{fill}).copy() for key in {name}.column_names}}"
        return _by_column(what, code)
    return _convert(what, f"np.asarray({name}{fill}).copy()")


def _xarray(obj: Any, name: str) -> _Advice | None:
    what = f"an xarray {type(obj).__name__}, {_LABELS}"
    if isinstance(obj, imported("xarray", "Dataset")):
        code = f"{{key: array.to_numpy().copy() for key, array in {name}.items()}}"
        return _Advice(what, f"pass its variables, `{code}`, {_MANY}", is_copy=True)
    return _convert(what, f"{name}.to_numpy().copy()") if hasattr(type(obj), "to_numpy") else None


def _sparse(obj: Any, name: str) -> _Advice | None:
    # The `todense` of SciPy's matrices gives an np.matrix.
    for method in "toarray", "todense":
        if hasattr(type(obj), method):
            return _convert(f"a sparse {type(obj).__name__}, {_NOT_PLAIN}", f"{name}.{method}()")
    return None


def _dask(obj: Any, name: str) -> _Advice | None:
    if not hasattr(type(obj), "compute"):
        return None
    return _convert(f"a Dask {type(obj).__name__}, which has no data yet", f"{name}.compute()")


def _jax(obj: Any, name: str) -> _Advice | None:
    if is_tracer(obj):
        return _Advice(
            "a JAX tracer, which has no data",
            "return it from the function that jit, grad or vmap traces, and make this call outside",
        )
    if str(getattr(obj, "dtype", "")).startswith("key<"):
        fix = f"pass `jax.random.key_data({name})`, and give the result to jax.random.wrap_key_data"
        return _Advice("a JAX random key, which hides its bits", fix)
    return _sparse(obj, name)


def is_tracer(obj: object) -> bool:
    return isinstance(obj, imported("jax.core", "Tracer"))


def _torch(obj: Any, name: str) -> _Advice | None:
    if isinstance(obj, imported("torch.nn", "Module")):
        gradients = f"[p.grad for p in {name}.parameters()]"
        fix = f"pass `{name}.state_dict()`, or its gradients `{gradients}`, {_MANY}"
        return _Advice(f"a torch module ({type(obj).__name__})", fix)
    if isinstance(obj, imported("torch.optim", "Optimizer")):
        return _Advice("a torch optimizer", f"pass `{name}.state_dict()['state']` {_MANY}")
    if isinstance(obj, imported("torch.masked", "MaskedTensor")):
        return _convert("a masked tensor, and its mask would be ignored", f"{name}.to_tensor(value)")
    if str(getattr(obj, "layout", "")) not in ("", "torch.strided"):
        return _convert(f"a tensor of layout {obj.layout}", f"{name}.to_dense()")
    return None


_LIBRARIES: dict[str, Callable[[Any, str], _Advice | None]] = {
    "numpy": _numpy,
    "pandas": _pandas,
    "polars": _polars,
    "pyarrow": _arrow,
    "xarray": _xarray,
    "scipy": _sparse,
    "sparse": _sparse,
    "dask": _dask,
    "jax": _jax,
    "torch": _torch,
}


def _is_tree(obj: object) -> bool:
    """JAX is not asked to take it apart: a sparse array is a tree too, and its indices must not be summed."""
    return "jax.tree_util" in sys.modules and not sys.modules["jax.tree_util"].all_leaves([obj])


def _as_tree(obj: object, name: str) -> _Advice:
    return _Advice(
        f"a {type(obj).__name__}, which is one of JAX's trees",
        f"pass `jax.tree.leaves({name})` {_MANY}, and put the result together with "
        f"`jax.tree.unflatten(jax.tree.structure({name}), result)`",
    )


def _for_record(obj: Any, name: str) -> _Advice | None:
    if obj is None or isinstance(obj, dict | list | tuple):
        return None
    if _is_tree(obj):
        return _as_tree(obj, name)
    if dataclasses.is_dataclass(obj) and not isinstance(obj, type):
        # `dataclasses.asdict` would copy the arrays.
        code = f"{{f.name: getattr({name}, f.name) for f in dataclasses.fields({name})}}"
        return _Advice(f"a dataclass ({type(obj).__name__})", f"pass its fields, `{code}`, {_MANY}")
    return None


def _for_python(obj: Any, name: str) -> _Advice | None:
    what = f"a {type(obj).__name__}"
    if isinstance(obj, list | tuple | Mapping):
        stack = "" if isinstance(obj, Mapping) else f"pass `np.array({name})` for one array, "
        return _Advice(
            f"{what} of {len(obj)} item{'s' * (len(obj) != 1)}, not a buffer",
            f"{stack or 'pass '}aiocoll.Replicas for copies of one buffer, or `{name}` as it is {_MANY} for "
            f"separate numbers or arrays; anything else can go to {_OBJECTS}",
        )
    if isinstance(obj, range):
        return _convert(what, f"np.array({name})")
    if isinstance(obj, Set) and not isinstance(obj, MappingView):
        return _convert(f"{what}, whose order differs between processes", f"np.array(sorted({name}))")
    if isinstance(obj, Awaitable):
        return _Advice(f"{what}, not its result", "await it first")
    if isinstance(obj, Iterator | MappingView):
        return _Advice(what, f"pass `np.array(list({name}))` for one array, or `{name}` as it is {_MANY}")
    if isinstance(obj, datetime.date):
        in_utc = ".astimezone(datetime.UTC).replace(tzinfo=None)" * bool(getattr(obj, "tzinfo", None))
        return _Advice(what, f"pass `np.datetime64({name}{in_utc})`; the result's item() is {what} again")
    if isinstance(obj, datetime.timedelta):
        return _Advice(what, f"pass `np.timedelta64({name})`; the result's item() is {what} again")
    if isinstance(obj, numbers.Number):
        fix = f"pass `float({name})`, or to keep it exact, `str({name})` to allgather_object"
        return _Advice(f"{what}, which has no fixed size", fix)
    return _for_record(obj, name)
