"""Numba helpers: cached kernels, the functions inlined into them, and methods on NamedTuples."""

import hashlib
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import types
from numba.extending import intrinsic, overload, overload_method
from numpy.typing import NDArray

from localecb.core.link_only import LinkOnlyCompiler
from localecb.scenario.ranker_registry import find_plugin_sources

# These aliases document an array's element type. Numba checks the exact types.
type Floats = NDArray[Any]
type Ints = NDArray[Any]
type Flags = NDArray[Any]

_OPTIONS = {
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "arcp", "nsz"},
    "no_cfunc_wrapper": True,
}
_SHARED_OPTIONS = _OPTIONS | {"pipeline_class": LinkOnlyCompiler, "forceinline": False}
_INLINE_OPTIONS = _SHARED_OPTIONS | {"forceinline": True}
"""A call passes every field of its NamedTuples on the stack, which costs more than most bodies."""


def compute_cache_key() -> str:
    """Return a hash of all source code that a kernel can contain.

    Numba invalidates a kernel when its own file changes, but not when a function or a constant
    from another file does. The key therefore covers every source of this package, and every source
    of each plug-in package that has compiled code. It includes the installation's path too,
    because Numba compiles separately for each installation.
    """
    digest = hashlib.sha256(os.fsencode(__file__))
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    for paths in find_plugin_sources():
        source = b"".join(path.read_bytes() for path in paths)
        if b"inline_jit" in source:
            digest.update(source)
    return digest.hexdigest()[:16]


def _get_cache_directory() -> str:
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = Path(os.environ.get("NUMBA_CACHE_DIR") or cache_home / "localecb")
    return str(root / compute_cache_key())


_CACHE_DIRECTORY = _get_cache_directory()


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate an entry point from Python. It is compiled on first call and cached on disk."""
    previous_directory, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _CACHE_DIRECTORY
    try:
        return numba.njit(function, cache=True, nogil=True, **_OPTIONS)
    finally:
        numba.config.CACHE_DIR = previous_directory


def inline_jit[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a function that is compiled into the kernels that call it.

    Called from Python, it runs as plain Python.
    """
    register_specialized(function, lambda *_: function)
    return function


def shared_jit[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `inline_jit`, for a long function, which is called and not copied into each caller.

    It must not return a view of an argument, since those are not reference-counted.
    """
    register_shared(function, lambda *_: function)
    return function


def register_shared(function: Callable[..., Any], specialize: Callable[..., Any]) -> None:
    """Make kernels call `specialize(*argument_types)` wherever they call `function`."""

    def body() -> None:
        """Identifies the inlined body of `function` to Numba."""

    body.__signature__ = signature = inspect.signature(function)  # type: ignore[attr-defined]
    register_specialized(body, specialize)
    names = ", ".join(signature.parameters)
    arguments = ", ".join(f"without_refcount({name})" for name in signature.parameters)
    namespace = {"body": body, "without_refcount": without_refcount, "__name__": __name__}
    exec(f"def {function.__name__}({names}): return body({arguments})", namespace)
    register = overload(function, _SHARED_OPTIONS, strict=False)
    _register_overload(register, function, lambda *_: namespace[function.__name__])


def register_specialized(function: Callable[..., Any], specialize: Callable[..., Any]) -> None:
    """Make kernels inline `specialize(*argument_types)` wherever they call `function`."""
    _register_overload(overload(function, _INLINE_OPTIONS, strict=False), function, specialize)


def compiled_method[Function: Callable[..., Any]](declaration: Function) -> Function:
    """Decorate a protocol's method, so that kernels can call it on NamedTuples that define it."""
    name = declaration.__name__
    _register_method(declaration, lambda self, *_: getattr(self.instance_class, name))
    return declaration


def optional_compiled_method[Function: Callable[..., Any]](default: Function) -> Function:
    """Like `compiled_method`, with `default` as the body for NamedTuples that do not define it."""
    name = default.__name__
    _register_method(default, lambda self, *_: getattr(self.instance_class, name, default))
    return default


def _register_method(declaration: Callable[..., Any], find_implementation: Any) -> None:
    register = overload_method(
        types.BaseNamedTuple, declaration.__name__, jit_options=_INLINE_OPTIONS, strict=False
    )
    _register_overload(register, declaration, find_implementation)


def _register_overload(
    register: Callable[..., Any], declaration: Callable[..., Any], find_implementation: Any
) -> None:
    find_implementation.__signature__ = inspect.signature(declaration)
    register(find_implementation)


def make_writable(value: Any) -> Any:
    """Return `value` with every read-only or unaligned array in it copied.

    Ray delivers read-only arrays, for which Numba would compile each kernel again.
    """
    if isinstance(value, np.ndarray):
        return value if value.flags.writeable and value.flags.aligned else value.copy()
    if isinstance(value, dict):
        return {name: make_writable(element) for name, element in value.items()}
    return value._make(map(make_writable, value)) if hasattr(value, "_make") else value


@intrinsic
def without_refcount(typing_context: Any, value_type: Any) -> Any:
    """Return a kernel's argument with reference counting disabled on all arrays nested in it.

    The caller keeps the arrays alive, so the kernel must not return anything derived from the
    result. With reference counting, every call and every row view costs atomic operations, which
    take longer than the arithmetic.
    """

    def clear_meminfo(context: Any, builder: Any, numba_type: Any, value: Any) -> Any:
        if isinstance(numba_type, types.Array):
            array = context.make_array(numba_type)(context, builder, value)
            array.meminfo = array.meminfo.type(None)
            return array._getvalue()
        element_types = numba_type if isinstance(numba_type, types.BaseTuple) else ()
        for i, element_type in enumerate(element_types):
            element = clear_meminfo(context, builder, element_type, builder.extract_value(value, i))
            value = builder.insert_value(value, element, i)
        return value

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = clear_meminfo(context, builder, value_type, arguments[0])
        # Numba releases the result, which may hold other counted objects, such as a generator.
        context.nrt.incref(builder, value_type, result)
        return result

    return value_type(value_type), generate_code


@inline_jit
def dot(left: Floats, right: Floats) -> float:
    """Return the dot product over the length of `left`. For short vectors it beats a BLAS call."""
    total = np.float32(0.0)
    for i in range(len(left)):
        total += left[i] * right[i]
    return total  # type: ignore[return-value]


@inline_jit
def copy_vector(source: Floats, target: Floats) -> None:
    """Do `target[:len(source)] = source`. Numba takes seconds to compile the slice assignment."""
    for i in range(len(source)):
        target[i] = source[i]


def is_kernel_cached(kernel_name: str) -> bool:
    """Return whether the kernel named `kernel_name` has been compiled on this machine."""
    return any(Path(_CACHE_DIRECTORY).rglob(f"*.{kernel_name}-*.nbi"))
