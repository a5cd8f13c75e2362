"""Offer the kernels to onnxruntime as custom operators."""

import ctypes
import functools
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from vllm_qaic.backends.pages import mapped_zeros
from vllm_qaic.backends.sim.kernels.calls import CALL, SCRATCH_BYTES
from vllm_qaic.backends.sim.kernels.operators import OPERATORS, compiled
from vllm_qaic.backends.sim.names import DOMAIN
from vllm_qaic.backends.sim.ort import api
from vllm_qaic.backends.sim.ort.api import Api

_Address = ctypes.c_void_p
# Of OrtCustomOp. onnxruntime reads no member that a later version has added.
_VERSION = 16
_VARIADIC = 2


@functools.cache
def _returning(value: int) -> "ctypes._CFunctionType":
    return ctypes.CFUNCTYPE(_Address)(lambda: value)


class Operators:
    """The custom operators of one session, which must not outlive them."""

    def __init__(self, names: set[str], threads: int) -> None:
        self._threads = threads
        self._scratch = mapped_zeros([SCRATCH_BYTES], np.uint8)
        # All that onnxruntime has only the address of.
        self._kept: list[object] = []
        self.domain = api.create(Api.CreateCustomOpDomain, DOMAIN.encode())
        for name in sorted(names):
            api.call(Api.CustomOpDomain_Add, self.domain, self._declare(name))

    def close(self) -> None:
        """Free them, once their session has gone."""
        api.invoke(Api.ReleaseCustomOpDomain, self.domain)
        self._kept.clear()

    def _declare(self, name: str) -> ctypes.Array:
        """An OrtCustomOp that takes any inputs, and gives any number of float32 outputs."""
        label = ctypes.create_string_buffer(name.encode())
        create = ctypes.CFUNCTYPE(*[_Address] * 4, ctypes.POINTER(_Address))(self._creator(name))
        members = dict(
            version=_VERSION,
            CreateKernel=None,
            GetName=_returning(ctypes.addressof(label)),
            GetExecutionProviderType=_returning(0),
            GetInputType=_returning(TensorProto.UNDEFINED),
            GetInputTypeCount=_returning(1),
            GetOutputType=_returning(TensorProto.FLOAT),
            GetOutputTypeCount=_returning(1),
            KernelCompute=None,
            KernelDestroy=_returning(0),
            GetInputCharacteristic=_returning(_VARIADIC),
            GetOutputCharacteristic=_returning(_VARIADIC),
            GetInputMemoryType=_returning(0),
            GetVariadicInputMinArity=_returning(1),
            GetVariadicInputHomogeneity=_returning(False),
            GetVariadicOutputMinArity=_returning(1),
            GetVariadicOutputHomogeneity=_returning(True),
            CreateKernelV2=create,
            KernelComputeV2=compiled(name).address,
        )
        operator = (_Address * len(members))(*(ctypes.cast(m, _Address) for m in members.values()))
        self._kept += label, create, operator
        return operator

    def _creator(self, name: str) -> Callable:
        def create(operator: int, same_api: int, info: int, kernel: "ctypes._Pointer") -> None:
            wanted = OPERATORS[name].attributes
            attributes = np.zeros(len(wanted), np.float32)
            for index, attribute in enumerate(wanted):
                given = info, attribute.encode(), attributes[index:].ctypes.data
                if absent := api.invoke(Api.KernelInfoGetAttribute_float, *given):
                    api.invoke(Api.ReleaseStatus, absent)
            call = np.zeros((), CALL)
            call["api"] = api.table()
            call["threads"] = self._threads
            call["scratch"] = self._scratch.ctypes.data
            call["attributes"] = attributes.ctypes.data
            self._kept += attributes, call
            kernel[0] = call.ctypes.data

        return create
