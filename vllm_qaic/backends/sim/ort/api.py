"""The functions that the simulator calls in the libonnxruntime.so of onnxruntime's wheel."""

import ctypes
import functools
from enum import IntEnum
from importlib.metadata import distribution, version

from vllm_qaic.errors import DeviceError

# The oldest version of the API that has all of these functions.
API_VERSION = 24
_Address = ctypes.c_void_p


class Api(IntEnum):
    """Each function's position in OrtApi, which no release changes. The wheel has no header."""

    CreateStatus = 0
    GetErrorMessage = 2
    CreateEnv = 3
    CreateSession = 7
    Run = 9
    CreateSessionOptions = 10
    SetIntraOpNumThreads = 24
    CreateCustomOpDomain = 26
    CustomOpDomain_Add = 27
    AddCustomOpDomain = 28
    CreateTensorWithDataAsOrtValue = 49
    GetTensorMutableData = 51
    CreateCpuMemoryInfo = 69
    KernelInfoGetAttribute_float = 85
    KernelContext_GetInputCount = 88
    KernelContext_GetInput = 90
    KernelContext_GetOutput = 91
    ReleaseStatus = 93
    ReleaseSession = 95
    ReleaseValue = 96
    ReleaseSessionOptions = 100
    ReleaseCustomOpDomain = 101
    AddSessionConfigEntry = 130
    KernelContext_ParallelFor = 274
    GetTensorElementTypeAndShapeDataReference = 414


@functools.cache
def table() -> int:
    """The address of OrtApi, which is an array of functions."""
    name = f"onnxruntime/capi/libonnxruntime.so.{version('onnxruntime')}"
    library = ctypes.CDLL(str(distribution("onnxruntime").locate_file(name)))
    library.OrtGetApiBase.restype = ctypes.POINTER(ctypes.CFUNCTYPE(_Address, ctypes.c_uint32))
    return library.OrtGetApiBase()[0](API_VERSION)


@functools.cache
def _function(name: Api, arguments: int) -> "ctypes._CFunctionType":
    # Each argument is an address or an integer, and both are passed alike.
    kind = ctypes.CFUNCTYPE(_Address, *[_Address] * arguments)
    return ctypes.cast(table(), ctypes.POINTER(kind))[name]


def invoke(name: Api, *arguments: object) -> int | None:
    """Call a function, and give what it returns."""
    return _function(name, len(arguments))(*arguments)


def call(name: Api, *arguments: object) -> None:
    """Call a function that returns a status. Raises a DeviceError if it failed."""
    if status := invoke(name, *arguments):
        message = ctypes.string_at(invoke(Api.GetErrorMessage, status) or 0)
        invoke(Api.ReleaseStatus, status)
        raise DeviceError(f"The simulator failed: {message.decode(errors='replace')}")


def create(name: Api, *arguments: object) -> int | None:
    """Call a function that gives an address through its last argument."""
    result = _Address()
    call(name, *arguments, ctypes.byref(result))
    return result.value
