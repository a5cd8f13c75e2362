"""Run a kernel's tasks on the session's threads."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from vllm_qaic.backends.sim.kernels.calls import Call, allocate, check, invoke
from vllm_qaic.backends.sim.kernels.compiling import kernel, specialised
from vllm_qaic.backends.sim.kernels.vectors import CACHE_LINE, Pointer, take_next
from vllm_qaic.backends.sim.kernels.vectors.primitive import INT64, Code, Definition, primitive
from vllm_qaic.backends.sim.ort.api import Api

# Each thread's counter has a cache line to itself.
_APART = CACHE_LINE // 8
# What the templates below call. `parallel` gives each copy its own.
task: Any = None
as_callback: Any = None


class _Work(NamedTuple):
    """A job, and each thread's next task."""

    job: tuple
    tasks: int
    threads: int
    counters: Pointer


def parallel(function: Callable) -> Any:  # noqa: ANN401
    """Turn `function(job, index, thread)` into a kernel `(call, job, count)` that runs each index.

    Tasks that run at the same time differ in `thread`, which is below `call.threads`.
    """
    name = function.__name__
    worker = kernel(specialised(_work, name, task=kernel(function)))
    return kernel(specialised(_start, name, as_callback=_callback_of(worker)))


def _work(work: _Work, thread: int) -> None:
    """Do this thread's share in order, so that it reads memory in order. Then help the others."""
    for turn in range(work.threads):
        owner = (thread + turn) % work.threads
        stop = work.tasks * (owner + 1) // work.threads
        while True:
            index = take_next(work.counters + owner * _APART)
            if index >= stop:
                break
            task(work.job, index, thread)


def _start(call: Call, job: tuple, count: int) -> None:
    threads = min(call.threads, count)
    counters = allocate(call, np.int64, threads * _APART)
    for owner in range(threads):
        counters[owner * _APART] = count * owner // threads
    callback, data = as_callback(_Work(job, count, threads, counters))
    name = Api.KernelContext_ParallelFor
    check(call, invoke(call.api, name, call.context, callback, threads, 0, data))


def _callback_of(worker: Any) -> Any:  # noqa: ANN401
    """A primitive that gives `worker` as a C function of (data, thread), and the data for it."""

    def define(work: types.Type) -> Definition:
        compiled = worker.compile_for(work, types.int64)

        def emit(code: Code, value: ir.Value) -> ir.Value:
            context = code.context
            module = code.builder.module
            kind = ir.FunctionType(ir.VoidType(), [value.type.as_pointer(), INT64])
            callback = ir.Function(module, kind, module.get_unique_name("callback"))
            callback.linkage = "internal"
            body = ir.IRBuilder(callback.append_basic_block())
            arguments = body.load(callback.args[0]), callback.args[1]
            context.call_internal_no_propagate(body, compiled.fndesc, compiled.signature, arguments)
            body.ret_void()
            context.add_linking_libs([compiled.library])
            parts = callback, cgutils.alloca_once_value(code.builder, value)
            return cgutils.pack_array(
                code.builder, [code.builder.ptrtoint(p, INT64) for p in parts]
            )

        return types.UniTuple(types.int64, 2), emit

    return primitive(define)
