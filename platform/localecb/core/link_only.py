"""A Numba pipeline for functions that only kernels call, which it neither optimises nor assembles.

Numba optimises each function together with everything that it calls, and generates machine code
for it, so nested code is processed once per level. A kernel does both anyway for all the code that
it links, which makes that work redundant. This uses Numba's internal classes.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _CodegenWithoutEnvironment:
    """A function without machine code has no address at which to store its Python environment."""

    def __init__(self, codegen: Any) -> None:
        self._codegen = codegen

    def __getattr__(self, name: str) -> Any:
        return getattr(self._codegen, name)

    def set_env(self, name: str, environment: Any) -> None:
        pass


class _LinkOnlyLibrary(JITCodeLibrary):
    @property
    def codegen(self) -> Any:
        return _CodegenWithoutEnvironment(self._codegen)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True


class LinkOnlyCompiler(Compiler):
    """The value of Numba's `pipeline_class` option."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.state.library = _LinkOnlyLibrary(self.state.targetctx.codegen(), "link_only")
