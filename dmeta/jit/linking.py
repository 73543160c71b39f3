"""Optimise a kernel and all its callees as one LLVM module.

numba optimises every function and generates its machine code, and repeats both in each caller. Here a
function stays unoptimised IR until Python needs its address.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from llvmlite import binding as llvm
from numba.core import cgutils
from numba.core.codegen import JITCodeLibrary, RuntimeLinker
from numba.core.registry import cpu_target

PYTHON_WRAPPER_PREFIX = "_ZN7cpython"
C_WRAPPER_PREFIX = "cfunc."
ENVIRONMENT_PREFIX = "_ZN08NumbaEnv"

_subroutines: dict[str, dict[Any, Any]] = defaultdict(dict)


class _DeferredCodegen:
    """The code generator of a library that has no machine code, and so no environment variable to set."""

    def __init__(self, codegen: Any) -> None:
        self._codegen = codegen

    def set_env(self, name: str, environment: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._codegen, name)


class DeferredLibrary(JITCodeLibrary):
    """A numba code library that generates machine code only when one of its functions needs an address."""

    _has_machine_code = False
    _uses_environment = False

    @property
    def codegen(self) -> Any:
        return self._codegen if self._has_machine_code else _DeferredCodegen(self._codegen)

    def add_ir_module(self, ir_module: Any) -> None:
        text = str(ir_module)
        self._uses_environment |= text.count(ENVIRONMENT_PREFIX) > 1  # a definition and a use
        module = llvm.parse_assembly(cgutils.normalize_ir_text(text))
        module.data_layout = self._codegen._data_layout
        self._final_module.link_in(module)

    def finalize(self) -> None:
        self._finalized = True
        self._definitions = {function.name for function in self.get_defined_functions()}
        for name in self._definitions:
            function = self.get_function(name)
            if function.linkage == llvm.Linkage.external:
                function.linkage = "weak_odr"  # linking keeps it, and accepts a duplicate
        if self._uses_environment or any(
            name.startswith(PYTHON_WRAPPER_PREFIX) for name in self._definitions
        ):
            self._generate_machine_code()

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        if not self._has_machine_code and name not in self._definitions:
            return 0
        self._generate_machine_code()
        return super().get_pointer_to_function(name)

    def _get_module_for_linking(self) -> Any:
        self._ensure_finalized()
        self._generate_machine_code()
        return super()._get_module_for_linking()

    def _finalize_final_module(self) -> None:
        self._has_machine_code = True
        super()._finalize_final_module()

    def _generate_machine_code(self) -> None:
        if self._has_machine_code:
            return
        self._link_dependencies()
        self._set_linkage()
        self._prune_reference_counts()
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)
        self._final_module.verify()
        self._finalize_final_module()

    def _prune_reference_counts(self) -> None:
        """Remove paired reference count operations first, since a loop that has them is not vectorised."""
        if any(function.name == "NRT_incref" for function in self._final_module.functions):
            passes = llvm.create_new_module_pass_manager()
            passes.add_always_inliner_pass()
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.add_refprune_pass()
            passes.run(self._final_module, self._codegen._pass_builder())

    def _link_dependencies(self) -> None:
        libraries = list(dict.fromkeys(self._linking_libraries))
        compiled = []
        for library in libraries:  # grows to the transitive closure
            self._reload_init.update(library._reload_init)
            if isinstance(library, DeferredLibrary) and not library._has_machine_code:
                self._final_module.link_in(library._final_module, preserve=True)
                libraries += [
                    other for other in dict.fromkeys(library._linking_libraries) if other not in libraries
                ]
            else:
                compiled.append(library)
        # These export `linkonce_odr` functions, which are linked only if the module already refers to them.
        for library in compiled:
            self._final_module.link_in(library._get_module_for_linking(), preserve=True)

    def _set_linkage(self) -> None:
        """Make the callees internal, so that LLVM removes unused arguments and functions."""
        module = self._final_module
        recursive = {variable.name.removeprefix(RuntimeLinker.PREFIX) for variable in module.global_variables}
        for function in self.get_defined_functions():
            if function.name in self._definitions and function.linkage == llvm.Linkage.weak_odr:
                function.linkage = "external"
                if function.name.startswith((PYTHON_WRAPPER_PREFIX, C_WRAPPER_PREFIX)):
                    # A wrapper only calls the C API, and takes longer to optimise than most kernels.
                    function.add_function_attribute("noinline")
                    function.add_function_attribute("optnone")
            elif function.name not in recursive and not function.name.startswith("NRT_"):
                function.linkage = "internal"  # numba finds its reference counting functions by name


@contextlib.contextmanager
def configure_compiler(options: dict[str, Any]) -> Iterator[None]:
    """Configure numba for a kernel with `options`. The caller must hold numba's compiler lock.

    The rounding of a `fastmath` kernel depends on the order of LLVM's passes, so it keeps numba's order.
    numba shares subroutines such as `**` whatever flags their first caller had, which would make rounding
    depend on the order of compilation. So each set of flags has its own subroutines.
    """
    context, fastmath = cpu_target.target_context, options.get("fastmath")
    codegen = context.codegen()
    previous = codegen._library_class, context.cached_internal_func
    codegen._library_class = JITCodeLibrary if fastmath else DeferredLibrary
    context.cached_internal_func = _subroutines[
        repr(sorted(fastmath) if isinstance(fastmath, set) else fastmath)
    ]
    try:
        yield
    finally:
        codegen._library_class, context.cached_internal_func = previous
