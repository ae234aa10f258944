"""All use of what numba and llvmlite do not document as public. A lint rule keeps it here.

To support another release of numba, edit this file and the pin in pyproject.toml. The `context`
that an intrinsic's generator receives is such an internal too, so only these functions look in it.
"""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numba
from llvmlite import ir
from llvmlite.binding import ffi
from numba import types
from numba.core import cgutils, config
from numba.core.caching import NullCache
from numba.core.codegen import JITCodeLibrary, get_host_cpu_features
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.errors import TypingError
from numba.core.registry import cpu_target
from numba.core.serialize import dumps
from numba.cpython.unsafe.numbers import leading_zeros
from numba.misc.appdirs import AppDirs
from numba.np.arrayobj import populate_array
from numba.np.numpy_support import as_dtype

Context = Any  # numba's or numba-cuda's target context
Dispatcher = Any  # a compiled function, as `numba.njit` returns it

compiler_lock = global_compiler_lock  # re-entrant, and held throughout any compilation
count_leading_zeros = leading_zeros  # for compiled code
numpy_dtype = as_dtype  # of a numba type
typing_error = TypingError  # by which an overload refuses its arguments' types


# Settings


def is_jit_disabled() -> bool:
    return bool(config.DISABLE_JIT)


def cpu_features() -> set[str]:
    """Return those of the CPU being compiled for, such as "+avx2"."""
    chosen = config.CPU_FEATURES
    return set((get_host_cpu_features() if chosen is None else chosen).split(","))


def cache_directory() -> str:
    """Return NUMBA_CACHE_DIR, or else numba's folder in the user's cache."""
    return config.CACHE_DIR or AppDirs("numba", False).user_cache_dir


# Locks


def acquire_locks() -> None:
    """Take every lock that compiling needs."""
    compiler_lock.acquire()
    ffi.lib._lock.__enter__()  # also taken, outside compilations, to free LLVM's objects


def release_locks() -> None:
    ffi.lib._lock.__exit__(None, None, None)
    compiler_lock.release()


# Compiling and caching


class CodeStore(Protocol):
    """Keeps one function's code. The repr of `target` tells what it was compiled for."""

    def load(self, target: object) -> bytes | None: ...

    def save(self, target: object, content: bytes) -> None: ...


def _target(codegen: Any) -> object:
    settings = config.BOUNDSCHECK, config.OPT, config.LOOP_VECTORIZE, config.SLP_VECTORIZE
    return settings, codegen.magic_tuple()


class _Cache(NullCache):
    """`define` makes one of our symbols callable, as code that names it needs before it loads."""

    def __init__(self, store: CodeStore, define: Callable[[str], object]) -> None:
        self._store, self._define = store, define

    def load_overload(self, sig: object, target_context: Context) -> CompileResult | None:
        content = self._store.load(_target(target_context.codegen()))
        if content is None:
            return None
        symbols, payload = pickle.loads(content)
        for symbol in symbols:
            self._define(symbol)
        return CompileResult._rebuild(target_context, *payload)

    def save_overload(self, sig: object, cres: CompileResult) -> None:
        if not cres.library.has_dynamic_globals:  # which are addresses in this process
            names = (own.name for own in cres.library._final_module.functions)
            symbols = [name for name in names if name.startswith("fastreg.")]
            self._store.save(_target(cres.codegen), dumps((symbols, cres._reduce())))


class _Library(JITCodeLibrary):
    """Optimises only the whole module. numba's earlier passes serve to remove reference counts."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout


class _Fragment(_Library):
    """Code that is only ever linked into its callers, and so is optimised and assembled there."""

    @property
    def codegen(self) -> Any:
        own = copy.copy(self._codegen)
        own.set_env = lambda *_: None  # which would write to a variable that has no address
        return own

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True


# Passes for what kernels lack: closures, with blocks, array expressions and inlined overloads.
_NEEDLESS = {
    "InlineClosureLikes",
    "InlineInlinables",
    "InlineOverloads",
    "LiteralPropagationSubPipelinePass",
    "LiteralUnroll",
    "MakeFunctionToJitFunction",
    "NopythonRewrites",
    "WithLifting",
}


def _compiler_into(kind: type[_Library], name: str) -> type:
    class IntoLibrary(Compiler):
        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)
            self.state.library = kind(self.state.targetctx.codegen(), name)
            self.state.library.enable_object_caching()

        def define_pipelines(self) -> list[Any]:
            (manager,) = super().define_pipelines()
            manager.passes = [own for own in manager.passes if own[0].__name__ not in _NEEDLESS]
            manager.finalize()
            return [manager]

    return IntoLibrary


def compile_once(
    function: Callable[..., Any],
    takes: Sequence[types.Type],
    store: CodeStore | None,
    define: Callable[[str], object],
    *,
    for_python: bool,
    **options: object,
) -> Dispatcher:
    """Compile for these types alone, with no reference counts and so no allocation.

    With no `store`, the result is compiled into its callers. `options` are those of `numba.njit`.
    """
    dispatcher = numba.njit(
        no_cpython_wrapper=not for_python,
        no_cfunc_wrapper=True,
        _nrt=False,
        pipeline_class=_compiler_into(_Library if store else _Fragment, function.__qualname__),
        **options,
    )(function)
    if store is not None:
        dispatcher._cache = _Cache(store, define)
    dispatcher.compile(tuple(takes))
    dispatcher.disable_compile()
    return dispatcher


class CompiledOnDemand(Protocol):
    """A subclass's instance may be named in compiled code, which then calls its `callee`."""

    def callee(self) -> Any: ...

    @property
    def _numba_type_(self) -> types.Type:
        callee = self.callee()
        refresh_overloads()
        return cpu_target.typing_context.resolve_value_type(callee)


def refresh_overloads() -> None:
    """Let a compilation that is under way see the overloads registered since it began."""
    cpu_target.typing_context.refresh()


# Writing instructions


def stack_slot(builder: ir.IRBuilder, kind: ir.Type) -> ir.Value:
    """Allocate in the entry block, from where LLVM promotes the slot to a register."""
    return cgutils.alloca_once(builder, kind)


def call_function(
    builder: ir.IRBuilder, name: str, returns: ir.Type, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Call a function by name, declaring it if need be."""
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def no_value(context: Context) -> ir.Value:
    """Return what an intrinsic gives for None."""
    return context.get_dummy_value()


def pack_tuple(
    context: Context, builder: ir.IRBuilder, kind: types.Type, items: Sequence[ir.Value]
) -> ir.Value:
    return context.make_tuple(builder, kind, items)


def unpack_tuple(builder: ir.IRBuilder, value: ir.Value) -> list[ir.Value]:
    return cgutils.unpack_tuple(builder, value)


def load_element(
    context: Context, builder: ir.IRBuilder, kind: types.Type, pointer: ir.Value
) -> ir.Value:
    """Read a value as an array stores it, which for a boolean is not as a register does."""
    return context.unpack_value(builder, kind, pointer)


class ArrayFields(Protocol):
    """Each is loaded when it is asked for."""

    data: ir.Value  # a pointer to the first element
    shape: ir.Value  # a tuple
    strides: ir.Value  # a tuple, in bytes


def unpack_array(
    context: Context, builder: ir.IRBuilder, kind: types.Array, value: ir.Value
) -> ArrayFields:
    return context.make_array(kind)(context, builder, value)


def array_at(
    context: Context,
    builder: ir.IRBuilder,
    kind: types.Array,
    address: ir.Value,
    shape: Sequence[ir.Value],
    strides: Sequence[ir.Value],
) -> ir.Value:
    """Make an array on memory that it does not own. The last stride is an element's size."""
    array = context.make_array(kind)(context, builder)
    populate_array(
        array,
        data=builder.inttoptr(address, array.data.type),
        shape=cgutils.pack_array(builder, shape),
        strides=cgutils.pack_array(builder, strides),
        itemsize=strides[-1],
        meminfo=None,
    )
    return array._getvalue()


# Calling a kernel by a symbol


class Signature(NamedTuple):
    returns: types.Type
    takes: tuple[types.Type, ...]


def signature_of(dispatcher: Dispatcher) -> Signature:
    (result,) = dispatcher.overloads.values()
    return Signature(result.signature.return_type, result.signature.args)


def address_of(dispatcher: Dispatcher) -> int:
    """Return the address of the machine code, which has numba's own calling convention."""
    (result,) = dispatcher.overloads.values()
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


def call_symbol(
    context: Context,
    builder: ir.IRBuilder,
    symbol: str,
    signature: Signature,
    arguments: Sequence[ir.Value],
) -> ir.Value:
    """Call code that has that convention, and pass on any exception."""
    convention = context.call_conv
    kind = convention.get_function_type(*signature)
    function = cgutils.get_or_insert_function(builder.module, kind, symbol)
    status, result = convention.call_function(builder, function, *signature, arguments)
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)
    return result


def call_on_reload(context: Context, hook: Callable[[], None]) -> None:
    """Pickle a hook with the code being written, for numba's cache to unpickle first and call.

    numba 0.61 keeps no such hooks.
    """
    getattr(context.active_code_library, "_reload_init", set[object]()).add(hook)


def keep_with_code(context: Context, constant: object) -> None:
    """Pickle an object with the code being written, and with any cached caller of that."""
    context.environment.consts.append(constant)
