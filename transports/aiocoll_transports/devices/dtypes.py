"""Element types that NumPy lacks, carried as records of one field that is named after torch's type.

Importing ml_dtypes holds the interpreter for most of a second, and neither moving nor reducing needs it.
So until the program has imported it, or must be handed a NumPy array, such records stand in for its types.
torch's packed types have no other form.
"""

import sys
from typing import Any

import numpy as np

_EXTENSION_SIZES = {"bfloat16": 2, "complex32": 4} | {
    f"float8_{layout}": 1 for layout in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
}
# ml_dtypes too has a `uint4`, but the two promise no common layout, so these keep their prefix.
_PACKED_SIZES = (
    {"torch.bits16": 2}
    | {f"torch.{name}": 1 for name in ("float4_e2m1fn_x2", "bits1x8", "bits2x4", "bits4x2", "bits8")}
    | {f"torch.{sign}int{bits}": 1 for sign in ("", "u") for bits in range(1, 8)}
)

STAND_INS: dict[str, np.dtype[Any]] = {
    name: np.dtype([(f"torch.{name.removeprefix('torch.')}", f"u{size}")])
    for name, size in (_EXTENSION_SIZES | _PACKED_SIZES).items()
}
_NAMES = {dtype: name for name, dtype in STAND_INS.items()}


def type_name(dtype: np.dtype[Any]) -> str:
    """`dtype.name`, or the name of the type that it stands in for."""
    return _NAMES.get(dtype) or dtype.name


def is_packed(dtype: np.dtype[Any]) -> bool:
    return _NAMES.get(dtype) in _PACKED_SIZES


def same_type(a: np.dtype[Any], b: np.dtype[Any]) -> bool:
    """Whether they are equal, or one stands in for the other."""
    return a == b or ((a in _NAMES) != (b in _NAMES) and numpy_type(a) == numpy_type(b))


def at_hand(name: str) -> np.dtype[Any]:
    """The type of a name in `STAND_INS`, as well as it can be had without an import."""
    scalar_type: type[np.generic] | None = getattr(sys.modules.get("ml_dtypes"), name, None)
    return STAND_INS[name] if scalar_type is None else np.dtype(scalar_type)


def numpy_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """`dtype` as users' NumPy code needs it, which may take the import."""
    if dtype.names is None or (name := _NAMES.get(dtype, "")) not in _EXTENSION_SIZES:
        return dtype
    import ml_dtypes  # noqa: F401

    return at_hand(name)


def torch_type(dtype: np.dtype[Any]) -> Any:
    """torch's type with the same layout, or None."""
    torch = sys.modules["torch"]
    name = type_name(dtype)
    if not dtype.isnative or f"torch.{name}" in _PACKED_SIZES:
        return None
    found = getattr(torch, name.removeprefix("torch."), None)
    return found if isinstance(found, torch.dtype) else None
