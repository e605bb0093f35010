"""A vector value for kernels: four registers of floats, with arithmetic, comparisons and reductions.

LLVM's own vectoriser cannot keep a sum in registers across an inner loop, nor find where a maximum is.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.codegen import get_host_cpu_features
from numba.core.datamodel import DataModelManager
from numba.core.typing import Signature
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import DTypeLike

CPU_FEATURES = set((get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(","))
LANE_BYTES = 256 if "+avx512f" in CPU_FEATURES else 128 if "+avx" in CPU_FEATURES else 64
PADDING = 64  # rows of a multiple of this many values suit every processor
REGISTER = LANE_BYTES // 16  # float32 values in one register
Intrinsic = tuple[Signature, Callable[..., ir.Value]]  # a signature, and the function that generates its code


def padded(size: int) -> int:
    return math.ceil(size / PADDING) * PADDING


def _aligned(allocate: Callable[[int, DTypeLike], np.ndarray], shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Starts on a cache line: a load across two of them counts twice."""
    size = math.prod(shape)
    memory = allocate(size + 64 // np.dtype(dtype).itemsize, dtype)
    start = -memory.ctypes.data % 64 // memory.itemsize
    return memory[start : start + size].reshape(shape)


aligned_zeros, aligned_empty = partial(_aligned, np.zeros), partial(_aligned, np.empty)


class Lanes(types.Type):
    def __init__(self, dtype: types.Type, count: int | None = None) -> None:
        self.dtype, self.count = dtype, count or LANE_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Lanes({dtype}, {self.count})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), lanes.count))


def splat(builder: ir.IRBuilder, value: ir.Value, count: int) -> ir.Value:
    """LLVM: a vector with `value` in every lane."""
    blank = ir.Constant(ir.VectorType(value.type, count), ir.Undefined)
    first = builder.insert_element(blank, value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(ir.IntType(32), count), None))


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value, **options: object) -> ir.Value:
    """LLVM: a call of one of its built-in functions."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), arguments, **options)


def _address(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    arguments: Sequence[ir.Value],
    count: int | None = None,
) -> ir.Value:
    array, place = signature.args[:2]
    pairs = zip(cgutils.unpack_tuple(builder, arguments[1]), place) if array.ndim > 1 else [(arguments[1], place)]
    indices = [context.cast(builder, index, kind, types.intp) for index, kind in pairs]
    first = cgutils.get_item_pointer(
        context, builder, array, context.make_array(array)(context, builder, arguments[0]), indices
    )
    return builder.bitcast(first, context.get_value_type(Lanes(array.dtype, count)).as_pointer())


@intrinsic
def load(typing: object, array: types.Array, place: types.Type) -> Intrinsic:
    """The values from array[place] on, along the last axis."""
    return Lanes(array.dtype)(array, place), lambda c, builder, s, a: builder.load(_address(c, builder, s, a), align=4)


@intrinsic(prefer_literal=True)
def load_some(typing: object, array: types.Array, place: types.Type, count: types.IntegerLiteral) -> Intrinsic:
    """`load` for rows too short for it. `count` must be a constant."""
    lanes = Lanes(array.dtype, count.literal_value)
    return lanes(array, place, count), lambda c, b, s, a: b.load(_address(c, b, s, a, lanes.count), align=4)


@intrinsic
def store(typing: object, array: types.Array, place: types.Type, values: Lanes) -> Intrinsic:
    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        builder.store(arguments[2], _address(context, builder, signature, arguments, values.count), align=4)
        return context.get_dummy_value()

    return types.none(array, place, Lanes(array.dtype, values.count)), generate


@intrinsic
def width(typing: object, array: types.Array) -> Intrinsic:
    """How many of this array's values `load` takes."""
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, Lanes(array.dtype).count)


@intrinsic
def counting(typing: object, array: types.Array) -> Intrinsic:
    """0, 1, 2... in this array's type."""
    lanes = Lanes(array.dtype)
    return lanes(array), lambda context, *_: context.get_value_type(lanes)([float(i) for i in range(lanes.count)])


def _typed(operands: tuple, emit: Callable[..., ir.Value], reduces: bool = False) -> Intrinsic:
    """The signature and code of emit(builder, *vectors). Scalars among the operands fill every lane."""
    lanes = next(operand for operand in operands if isinstance(operand, Lanes))

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        vectors = [
            value if kind == lanes else splat(builder, context.cast(builder, value, kind, lanes.dtype), lanes.count)
            for value, kind in zip(arguments, signature.args)
        ]
        return emit(builder, *vectors)

    return (lanes.dtype if reduces else lanes)(*operands), generate


def _arithmetic(function: Callable, instruction: str) -> None:
    @intrinsic
    def apply(typing: object, a: types.Type, b: types.Type) -> Intrinsic:
        return _typed((a, b), lambda builder, x, y: getattr(builder, instruction)(x, y, flags=["contract"]))

    @overload(function)
    def choose(a, b):  # type: ignore[no-untyped-def]  # Numba wants the same signature as the lambda's
        return (lambda a, b: apply(a, b)) if isinstance(a, Lanes) or isinstance(b, Lanes) else None


for _name, _instruction in ("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv"):
    _arithmetic(getattr(operator, _name), _instruction)


@intrinsic
def if_above(typing: object, a: types.Type, b: types.Type, then: types.Type, otherwise: types.Type) -> Intrinsic:
    """then where a > b, and otherwise elsewhere."""
    return _typed(
        (a, b, then, otherwise), lambda builder, x, y, p, q: builder.select(builder.fcmp_ordered(">", x, y), p, q)
    )


@intrinsic
def greatest(typing: object, values: Lanes) -> Intrinsic:
    name = f"vector.reduce.fmax.v{values.count}f{values.dtype.bitwidth}"
    return _typed((values,), lambda builder, x: call(builder, name, x.type.element, x, fastmath=["nnan"]), reduces=True)


@intrinsic
def root(typing: object, values: Lanes) -> Intrinsic:
    name = f"sqrt.v{values.count}f{values.dtype.bitwidth}"
    return _typed((values,), lambda builder, x: call(builder, name, x.type, x))


@intrinsic
def to_float(typing: object, values: Lanes) -> Intrinsic:
    lanes = Lanes(types.float32, values.count)
    return lanes(values), lambda context, builder, _, a: builder.sitofp(a[0], context.get_value_type(lanes))


@intrinsic
def zeros(typing: object, array: types.Array) -> Intrinsic:
    lanes = Lanes(array.dtype)
    return lanes(array), lambda context, *_: context.get_value_type(lanes)(None)


@intrinsic(prefer_literal=True)
def some_zeros(typing: object, array: types.Array, count: types.IntegerLiteral) -> Intrinsic:
    """`zeros`, to go with `load_some`."""
    lanes = Lanes(array.dtype, count.literal_value)
    return lanes(array, count), lambda context, *_: context.get_value_type(lanes)(None)


@intrinsic
def relu(typing: object, values: Lanes) -> Intrinsic:
    """As an integer maximum, which unlike a float one does not compete with multiplications for their ports."""

    def emit(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        bits = builder.bitcast(x, ir.VectorType(ir.IntType(values.dtype.bitwidth), values.count))
        zero = ir.Constant(bits.type, None)
        return builder.bitcast(builder.select(builder.icmp_signed(">", bits, zero), bits, zero), x.type)

    return _typed((values,), emit)
