"""How the kernels are compiled, and kept between starts."""

import functools
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FunctionType
from typing import Any

from llvmlite import ir
from numba import cfunc, types
from numba.core import compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.cpu_options import FastMathOptions
from numba.core.registry import cpu_target

from vllm_qaic.backends.sim.kernels.vectors.primitive import INT64, Code, Definition, primitive
from vllm_qaic.backends.sim.ort import api


class _Unfinished(JITCodeLibrary):
    """A function's code, which LLVM leaves alone until it is part of an entry point.

    `njit` would optimise it again for each level of its callers, which triples the first start.
    """

    def _optimize_functions(self, module: Any) -> None:  # noqa: ANN401
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _compiled(function: Callable, inline: bool) -> Any:  # noqa: ANN401
    flags = compiler.Flags()
    # A kernel makes no arrays and is never called from Python, so it needs no runtime or wrapper.
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.nrt = False
    flags.error_model = "numpy"
    flags.forceinline = inline
    flags.fastmath = FastMathOptions({"contract"})

    @functools.cache
    def compile_for(*arguments: types.Type) -> compiler.CompileResult:
        contexts = cpu_target.typing_context, cpu_target.target_context
        library = _Unfinished(contexts[1].codegen(), function.__qualname__)
        return compiler.compile_extra(*contexts, function, arguments, None, flags, {}, library)

    @functools.wraps(function)
    def define(*given: types.Type) -> Definition:
        result = compile_for(*map(types.unliteral, given))

        def emit(code: Code, *values: ir.Value) -> ir.Value:
            arguments = map(code.cast, values, given, result.signature.args)
            code.context.add_linking_libs([result.library])
            called = code.builder, result.fndesc, result.signature, list(arguments)
            return code.context.call_internal(*called)

        return result.signature.return_type, emit

    define.compile_for = compile_for  # type: ignore[attr-defined]
    return primitive(define)


def kernel(function: Callable) -> Any:  # noqa: ANN401
    """Let kernels call a function. Numba compiles it for each set of types that it is given."""
    return _compiled(function, inline=False)


def inlined(function: Callable) -> Any:  # noqa: ANN401
    """The same, for a function that takes or gives tiles, which must not leave the registers."""
    return _compiled(function, inline=True)


def unrolled(count: int) -> Callable[[Callable], Any]:
    """Turn `function(index, tile, ...)` into a kernel `(tile, ...)` that applies it `count` times.

    LLVM would not unroll so large a loop.
    """

    def decorate(function: Callable) -> Any:  # noqa: ANN401
        body = inlined(function)

        def define(*given: types.Type) -> Definition:
            result, emit_once = body(types.int64, *given)

            def emit(code: Code, tile: ir.Value, *others: ir.Value) -> ir.Value:
                for index in range(count):
                    tile = emit_once(code, INT64(index), tile, *others)
                return tile

            return result, emit

        return primitive(define)

    return decorate


def specialised(template: Callable, name: str, **constants: object) -> Callable:
    """A copy of a function, with a name of its own and with `constants` among its globals.

    A closure would not do. Numba links and caches functions by name, and would confuse the copies.
    """
    function = FunctionType(template.__code__, template.__globals__ | constants)
    function.__qualname__ = f"{template.__qualname__}_{name}"
    return function


def by_element(kernels: Mapping[types.Type, Any]) -> Any:  # noqa: ANN401
    """A kernel that is one of several, by the element that its first argument points to."""

    return primitive(lambda first, *others: kernels[first.dtype](first, *others))


@functools.cache
def _digest() -> str:
    """Of all the kernels' sources, and of the processor."""
    files = [*sorted(Path(__file__).parent.rglob("*.py")), Path(api.__file__)]
    processor = repr(cpu_target.target_context.codegen().magic_tuple()).encode()
    return hashlib.sha256(b"".join([processor, *(f.read_bytes() for f in files)])).hexdigest()[:12]


def entry_point(template: Callable, name: str, **constants: object) -> Any:  # noqa: ANN401
    """Compile a function of int64 arguments to a C function, or load it from Numba's cache.

    That cache watches only the function's own file, and hosts that share it could mix up their
    entries for one name. So the name has a digest.
    """
    function = specialised(template, f"{name}_{_digest()}", **constants)
    signature = types.int64(*[types.int64] * template.__code__.co_argcount)
    return cfunc(signature, cache=True, _nrt=False, error_model="numpy")(function)
