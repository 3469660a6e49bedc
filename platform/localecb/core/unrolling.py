"""Unrolls a loop over a tuple whose elements have different types, which Numba cannot iterate.

Numba's own `literal_unroll` does this too, but the policy's kernels then compile about 10% slower.
"""

import ast
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from localecb.core.jit import register_shared


def unroll_loops[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `shared_jit`, for a function whose first parameter's first field is such a tuple.

    Each top-level loop of the form `for i, item in enumerate(parameter.field)` is compiled as one
    copy of its body per element. The body must not use `break` or `continue`.
    """
    register_shared(
        function, lambda owner, *_: _create_unrolled(function, owner.fields[0], len(owner[0]))
    )
    return function


@cache
def _create_unrolled(function: Any, field: str, length: int) -> Callable[..., Any]:
    tree = ast.parse(inspect.getsource(function))
    ast.increment_lineno(tree, function.__code__.co_firstlineno - 1)
    definition: Any = tree.body[0]
    items, statements = f"{definition.args.args[0].arg}.{field}", []
    for statement in definition.body:
        if isinstance(statement, ast.For) and ast.unparse(statement.iter) == f"enumerate({items})":
            index_name, item_name = ast.unparse(statement.target).strip("()").split(", ")
            for i in range(length):
                statements += ast.parse(f"{index_name} = {i}; {item_name} = {items}[{i}]").body
                statements += statement.body
        else:
            statements.append(statement)
    definition.body, definition.decorator_list = statements, []
    namespace: dict[str, Any] = {}
    exec(compile(tree, function.__code__.co_filename, "exec"), function.__globals__, namespace)
    return namespace[function.__name__]
