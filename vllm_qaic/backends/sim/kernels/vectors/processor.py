"""The few operations for which each processor has instructions of its own.

Each has a plain form too, which serves any other processor. A lane of int32 is taken as four bytes
or as two int16.
"""

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target

from vllm_qaic.backends.sim.kernels.vectors.primitive import (
    INT8,
    INT16,
    INT32,
    Code,
    Definition,
    primitive,
)
from vllm_qaic.backends.sim.kernels.vectors.tiles import LANES, Tile, lane_by_lane, shuffled


class Processor:
    """Emits the operations for a target of LLVM's. Arguments and results are whole vectors."""

    def __init__(self, triple: str, features: str) -> None:
        self.is_arm = triple.startswith(("aarch64", "arm64"))
        self.has = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
        # The bits in a register that can hold bytes.
        self.bits = 512 if "avx512bw" in self.has else 256 if "avx2" in self.has else 128
        self.largest_table = 64 if "avx512vbmi" in self.has else 16

    def dot_bytes(self, code: Code, sums: ir.Value, left: ir.Value, right: ir.Value) -> ir.Value:
        """Add to each lane four products of bytes: from 0 to 127 on the left, by signed ones."""
        if self.has & {"avx512vnni", "avxvnni"}:
            return self._native(code, f"llvm.x86.avx512.vpdpbusd.{self.bits}", sums, left, right)
        if "dotprod" in self.has:
            name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
            return self._native(code, name, sums, _as(code, left, INT8), _as(code, right, INT8))
        if self.bits > 128:
            name = self._x86("avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512")
            operands = _as(code, left, INT8), _as(code, right, INT8)
            pairs = self._native(code, name, *operands, element=INT16)
        else:
            pairs = _adjacent_products(code, _as(code, left, INT8), _as(code, right, INT8), INT16)
        return self.dot_pairs(code, sums, pairs, pairs.type([1] * 2 * LANES))

    def dot_pairs(self, code: Code, sums: ir.Value, left: ir.Value, right: ir.Value) -> ir.Value:
        """Add to each lane two products of int16."""
        if self.has & {"avx512vnni", "avxvnni"}:
            return self._native(code, f"llvm.x86.avx512.vpdpwssd.{self.bits}", sums, left, right)
        operands = _as(code, left, INT16), _as(code, right, INT16)
        if self.bits > 128:
            name = self._x86("avx2.pmadd.wd", "avx512.pmaddw.d.512")
            products = self._native(code, name, *operands, element=INT32)
        else:
            products = _adjacent_products(code, *operands, INT32)
        return code.builder.add(sums, products)

    def look_up(self, code: Code, table: ir.Value, indices: ir.Value) -> ir.Value:
        """Replace each byte by an entry of `table`, of which its low bits are the index.

        The table has `largest_table` entries, and repeats them if there is room.
        """
        builder = code.builder
        table = _as(code, table, INT8)
        indices = _as(code, indices, INT8)
        if "avx512vbmi" in self.has:
            return _as(
                code, self._native(code, "llvm.x86.avx512.permvar.qi.512", table, indices), INT32
            )
        indices = builder.and_(indices, indices.type([15] * 4 * LANES))
        if self.is_arm:
            found = self._native(code, "llvm.aarch64.neon.tbl1.v16i8", table, indices)
        elif "ssse3" in self.has:
            name = self._x86("avx2.pshuf.b", "avx512.pshuf.b.512", "ssse3.pshuf.b.128")
            found = self._native(code, name, table, indices)
        else:
            found = indices
            for index in range(16):
                is_it = builder.icmp_signed("==", indices, indices.type([index] * 4 * LANES))
                entry = shuffled(code, table, table, [index] * 4 * LANES)
                found = builder.select(is_it, entry, found)
        return _as(code, found, INT32)

    def widen_halves(self, code: Code, bits: ir.Value) -> ir.Value:
        """Convert 16 finite float16, given as int16, to float32."""
        builder = code.builder
        floats = Tile(types.float32).vector
        integers = Tile(types.int32).vector
        if self.is_arm or "f16c" in self.has:
            return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), floats)
        # The sign stays on top, and the product corrects the exponent's bias.
        moved = builder.shl(builder.sext(bits, integers), integers([13] * LANES))
        moved = builder.and_(moved, integers([~0x70000000] * LANES))
        return builder.fmul(builder.bitcast(moved, floats), floats([2.0**112] * LANES))

    def _x86(self, avx2: str, avx512: str, sse: str = "") -> str:
        return "llvm.x86." + {128: sse, 256: avx2, 512: avx512}[self.bits]

    def _native(
        self, code: Code, name: str, *vectors: ir.Value, element: ir.Type | None = None
    ) -> ir.Value:
        """Call an intrinsic on each register's part of the vectors, and join the results."""
        element = element or vectors[0].type.element
        result = ir.VectorType(element, self.bits // element.width)
        parts = []
        for part in range(32 * LANES // self.bits):
            counts = (self.bits // vector.type.element.width for vector in vectors)
            lanes = (range(part * count, (part + 1) * count) for count in counts)
            pieces = (shuffled(code, v, v, own) for v, own in zip(vectors, lanes, strict=True))
            parts.append(code.call(name, result, *pieces))
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [shuffled(code, a, b, range(2 * a.type.count)) for a, b in pairs]
        return parts[0]


def _as(code: Code, vector: ir.Value, element: ir.IntType) -> ir.Value:
    return code.builder.bitcast(vector, ir.VectorType(element, 32 * LANES // element.width))


def _adjacent_products(code: Code, left: ir.Value, right: ir.Value, wide: ir.Type) -> ir.Value:
    """Multiply in a wider type, and add each even product to the next."""
    count = left.type.count
    widened = (code.builder.sext(vector, ir.VectorType(wide, count)) for vector in (left, right))
    products = code.builder.mul(*widened)
    return code.builder.add(
        *(shuffled(code, products, products, range(i, count, 2)) for i in (0, 1))
    )


_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
HOST = Processor(_TRIPLE, _FEATURES)
# Whether the registers hold 32 vectors. Otherwise they hold 8, or fewer.
HAS_WIDE_REGISTERS = HOST.bits == 512
LARGEST_TABLE = HOST.largest_table


def _on_tiles(operation: Callable[..., ir.Value]) -> Callable:
    def define(*operands: Tile) -> Definition:
        return lane_by_lane(operation, operands)

    return primitive(define)


dot_bytes = _on_tiles(HOST.dot_bytes)
dot_pairs = _on_tiles(HOST.dot_pairs)
look_up = _on_tiles(HOST.look_up)
