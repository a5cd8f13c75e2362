"""How a primitive is defined: a function that kernels call, and that emits LLVM code in place."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_builtin
from numba.core.typing.templates import AbstractTemplate, infer_global

INT8, INT16, INT32, INT64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


class Code(NamedTuple):
    """Where a primitive's code goes."""

    context: Any
    builder: ir.IRBuilder

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        """Call one of LLVM's intrinsics."""
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, arguments)

    def cast(self, value: ir.Value, given: types.Type, wanted: types.Type) -> ir.Value:
        """Convert a number, as Numba would."""
        return self.context.cast(self.builder, value, given, wanted)


# The result's type, and a function from a Code and the arguments' values to the result's value.
Definition = tuple[types.Type, Callable[..., ir.Value | None]]
Define = Callable[..., Definition | None]


def register(function: object, define: Define, *patterns: tuple[object, ...]) -> None:
    """Teach Numba a function or an operator, for arguments of the types in `patterns`.

    `define` takes the arguments' types. Unlike an overload, it compiles no function of its own,
    which keeps the first start short.
    """

    class Typing(AbstractTemplate):
        """Gives Numba the signature of a call."""

        key = function
        prefer_literal = True

        def generic(self, arguments: tuple, keywords: dict) -> object:
            found = define(*arguments)
            return found and found[0](*arguments)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list) -> ir.Value:  # noqa: ANN401
        found = define(*signature.args)
        assert found
        value = found[1](Code(context, builder), *values)
        return context.get_dummy_value() if value is None else value

    infer_global(function, types.Function(Typing))
    for pattern in patterns:
        lower_builtin(function, *pattern)(lower)


def primitive(define: Define) -> Any:  # noqa: ANN401
    """Make `define` callable in kernels. It is given the types of a call's arguments."""
    register(define, define, (types.VarArg(types.Any),))
    return define
