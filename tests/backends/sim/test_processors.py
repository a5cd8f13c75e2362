"""Each processor's own instructions beside NumPy: on this host, or for Arm emulated."""

import ctypes

import llvmlite.binding as llvm
import numpy as np
import pytest
import unicorn
from llvmlite import ir
from unicorn import arm64_const

from vllm_qaic.backends.sim.kernels.vectors.primitive import INT16, INT32, Code
from vllm_qaic.backends.sim.kernels.vectors.processor import HOST, Processor

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = "+ssse3,+avx2,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw"
# Each target, and instructions that its code must have.
TARGETS = {
    "sse2": (X86, "", "pmaddwd"),
    "ssse3": (X86, "+ssse3", "pshufb"),
    "avx2": (X86, AVX2, "vpmaddubsw vpshufb vcvtph2ps"),
    "avx-vnni": (X86, f"{AVX2},+avxvnni", "vpdpbusd"),
    "avx-512": (X86, AVX512, "vpmaddubsw zmm"),
    "avx-512-vnni": (X86, f"{AVX512},+avx512vnni", "vpdpbusd vpshufb zmm"),
    "avx-512-vbmi": (X86, f"{AVX512},+avx512vnni,+avx512vbmi", "vpermb"),
    "neon": (ARM, "+neon", "smull tbl fcvtl"),
    "neon-dot": (ARM, "+neon,+dotprod", "sdot"),
}


def module_for(processor):
    """`run(vectors)` reads vectors 0 to 6, and writes the results over the first four."""
    module = ir.Module()
    vector = ir.VectorType(INT32, 16)
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [vector.as_pointer()]), "run")
    builder = ir.IRBuilder(function.append_basic_block())
    code = Code(None, builder)
    places = [builder.gep(function.args[0], [INT32(index)]) for index in range(7)]
    sums, weights, rows, table, indices, pairs, _ = (builder.load(at, align=1) for at in places)
    halves = builder.load(
        builder.bitcast(places[6], ir.VectorType(INT16, 16).as_pointer()), align=1
    )
    results = (
        processor.dot_bytes(code, sums, weights, rows),
        processor.dot_pairs(code, sums, pairs, rows),
        processor.look_up(code, table, indices),
        builder.bitcast(processor.widen_halves(code, halves), vector),
    )
    for result, at in zip(results, places, strict=False):
        builder.store(result, at, align=1)
    builder.ret_void()
    return llvm.parse_assembly(str(module))


def run_here(module, machine, vectors):
    with llvm.create_mcjit_compiler(module, machine) as engine:
        engine.finalize_object()
        run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("run"))
        run(vectors.ctypes.data)


def run_emulated(module, machine, vectors):
    sections = llvm.ObjectFileRef.from_data(machine.emit_object(module)).sections()
    (text,) = (section.data() for section in sections if section.is_text())
    arm = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM)
    arm.ctl_set_cpu_model(arm64_const.UC_CPU_ARM64_MAX)
    arm.mem_map(0, 2**16)
    data, stack, end = 2**14, 2**15, 2**13
    arm.mem_write(0, text)
    arm.mem_write(data, vectors.tobytes())
    for register, value in dict(X0=data, SP=stack, LR=end).items():
        arm.reg_write(getattr(arm64_const, f"UC_ARM64_REG_{register}"), value)
    arm.emu_start(0, end)
    vectors.ravel()[:] = np.frombuffer(arm.mem_read(data, vectors.nbytes), np.int32)


@pytest.mark.parametrize("name", TARGETS)
def test_the_operations(name):
    triple, features, instructions = TARGETS[name]
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    processor = Processor(triple, features)
    machine = llvm.Target.from_triple(triple).create_target_machine(features=features, jit=True)
    assembly = machine.emit_assembly(module_for(processor))
    assert all(word in assembly for word in instructions.split())
    if triple == X86 and (HOST.is_arm or not processor.has <= HOST.has):
        pytest.skip("Its code was generated, but this host cannot run it.")

    rng = np.random.default_rng(0)
    sums = rng.integers(-1000, 1000, 16, np.int32)
    weights, rows = rng.integers(0, 128, 64, np.int8), rng.integers(-127, 128, 64, np.int8)
    weights[:8], rows[:4], rows[4:8] = 127, 127, -127
    table = np.resize(rng.integers(0, 256, processor.largest_table, np.uint8), 64)
    indices, pairs = rng.integers(0, 256, 64, np.uint8), rng.integers(-127, 128, 32, np.int16)
    halves = np.array([0, 6e-8, -3e-6, 65504, *rng.normal(0, 9, 28)], np.float16)
    given = sums, weights, rows, table, indices, pairs, halves
    vectors = np.stack([array.view(np.int32) for array in given])
    (run_emulated if triple == ARM else run_here)(module_for(processor), machine, vectors)

    def dot(left, right):
        return sums + (left.astype(int) * right).reshape(16, -1).sum(axis=1)

    np.testing.assert_array_equal(vectors[0], dot(weights, rows))
    np.testing.assert_array_equal(vectors[1], dot(pairs, rows.view(np.int16)))
    np.testing.assert_array_equal(vectors[2].view(np.uint8), table[indices % 64])
    np.testing.assert_array_equal(vectors[3].view(np.float32), halves[:16])
