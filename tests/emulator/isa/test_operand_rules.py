"""Each rule as a kernel with one choice: made wrongly it gets the finding, and rightly none."""

# ruff: noqa: E501

import pytest

from tests.emulator.isa.tiles import filled as full
from tests.emulator.isa.tiles import findings, only, tile

import nki.isa as nisa
import nki.language as nl

E, COMMAND = nisa.engine, nisa.reduce_cmd
F32, BF16, I32, U32, U16, U8 = nl.float32, nl.bfloat16, nl.int32, nl.uint32, nl.uint16, nl.uint8
MX8, DOUBLE = nl.float8_e4m3fn_x4, nisa.matmul_perf_mode.double_row


def t(dtype=F32, buffer=nl.sbuf, shape=(32, 8)):
    return full(shape, 0 if dtype == MX8 else 1, dtype, buffer)


def s(*shape, dtype=F32):
    return t(dtype, shape=shape)


def col(dtype=F32):
    return s(32, 1, dtype=dtype)


def psum(*shape, dtype=F32):
    return tile(shape or (8, 8), dtype, nl.psum)


def gathered(dtype=F32, buffer=nl.sbuf):
    return t(dtype, buffer).indirect(col(U16), 8)


def placed(partition, dtype=F32):
    result = nl.ndarray((32, 8), dtype, address=(partition, 64 * (dtype == F32)))
    nisa.memset(result, 0)
    return result


def tiled(position, size, rows=32):
    nisa.nc_matmul(psum(), s(rows, 8), s(rows, 8), tile_position=position, tile_size=size)


def double_row(dtype=nl.float8_e5m2, depth=2, **options):
    operand = s(32, depth, 16, dtype=dtype)
    nisa.nc_matmul(psum(16, 16), operand, operand, perf_mode=DOUBLE, **options)


def matmul_mx(height=8, partitions=32, scale=U8, start=0):
    left, right = s(partitions, height, dtype=MX8), s(partitions, 8, dtype=MX8)
    scales = s(32, height, dtype=scale)[start:], t(U8)
    nisa.nc_matmul_mx(psum(height, 8), left, right, *scales)


def range_select(op=nl.less, bound=F32, **options):
    nisa.range_select(t(), t(), nl.greater, op, col(bound), col(), **options)


def activate2(op0=nl.multiply, op1=nl.add, **options):
    nisa.activate2(t(), nl.exp, t(), 1.0, 1.0, op0, op1, **options)


# fmt: off
# (kernel, wrong choice, right choice, a word of the message)
INVALID = [
    (lambda v: nisa.tensor_tensor_scan(t(), t(), t(), v, nl.add, nl.add), None, 0, "not None"),
    (lambda v: nisa.memset(t(), v), 10**400, 10**30, "fits no dtype"),
    (lambda e: nisa.activation(t(), nl.log1p, t(), engine=e), E.scalar, E.gpsimd, "not scalar"),
    (lambda b: nisa.tensor_tensor(t(), t(buffer=nl.psum), t(buffer=b), nl.add), nl.psum, nl.sbuf, "both in PSUM"),
    (lambda n: nisa.tensor_tensor(t(), t(), s(32, n), nl.add), 1, 8, "tensor_scalar"),
    (lambda n: nisa.tensor_tensor(t(), t(), s(n, 8), nl.add), 16, 32, "partitions"),
    (lambda o: nisa.tensor_tensor(t(), t(), t(), o), nl.abs, nl.add, "one operand"),
    (lambda o: nisa.tensor_tensor(t(), t(), t(), o), nl.exp, nl.add, "not an operator"),
    (lambda d: nisa.tensor_tensor(t(d), t(d), t(d), nl.bitwise_or), F32, U16, "integers"),
    (lambda d: nisa.tensor_tensor(t(), t(d), t(), nl.add), MX8, BF16, "packs four"),
    (lambda b: nisa.tensor_tensor(t(buffer=b), t(), t(), nl.power), nl.psum, nl.sbuf, "sbuf"),
    (lambda e: nisa.tensor_tensor(t(), t(), t(), nl.add, e), E.scalar, E.gpsimd, "not scalar"),
    (lambda e: nisa.tensor_tensor(t(), t(), t(), nl.add, e), "dve", E.vector, "nisa.engine"),
    (lambda o: nisa.tensor_scalar(t(I32), t(I32), nl.add, 1, False, o, 1), nl.bitwise_or, nl.add, "both bitvec"),
    (lambda v: nisa.tensor_scalar(t(I32), t(I32), nl.bitwise_or, v), 0.5, 1, "32-bit integer"),
    (lambda v: nisa.tensor_scalar(t(), t(), nl.add, v), None, 0, "needs operand0"),
    (lambda v: nisa.tensor_scalar(t(), t(), nl.add, v), "1", 1, "must be a number"),
    (lambda v: nisa.tensor_scalar(t(), t(), nl.abs, v), 2.0, None, "None or 0"),
    (lambda v: nisa.tensor_scalar(t(), t(), nl.add, 1, operand1=v), 2.0, None, "without op1"),
    (lambda d: nisa.tensor_scalar(t(), t(), nl.add, col(d)), BF16, F32, "float32"),
    (lambda n: nisa.tensor_scalar(t(), t(), nl.add, s(32, n)), 8, 1, "1 element"),
    (lambda e: nisa.tensor_scalar(t(), t(), nl.add, 1, engine=e), E.gpsimd, E.scalar, "only rsqrt"),
    (lambda o: nisa.scalar_tensor_tensor(t(I32), t(I32), nl.add, 1, o, t(I32)), nl.bitwise_or, nl.add, "arithmetic"),
    (lambda o: nisa.tensor_scalar_reduce(t(), t(), nl.add, 1, o, col()), nl.subtract, nl.add, "reduce_op"),
    (lambda v: nisa.tensor_scalar_reduce(t(), t(), nl.add, 1, nl.add, col(), reduce_init=v), 1.0, None, "load_reduce"),
    (lambda v: nisa.tensor_scalar_reduce(t(), t(), nl.add, 1, nl.add, col(), v), True, False, "reverse0"),
    (lambda o: nisa.activation(t(), o, t()), nl.cos, nl.sin, "not an activation"),
    (lambda d: nisa.activation(t(), nl.exp, t(), col(d), col(d)), BF16, F32, "scale"),
    (lambda d: nisa.activation(t(), nl.exp, t(), col(d)), nl.tfloat32, BF16, "bias"),
    (lambda o: nisa.activation_reduce(t(), nl.exp, t(), o, col()), nl.maximum, nl.add, "reduce_op"),
    (lambda c: nisa.activation(t(), nl.exp, t(), reduce_cmd=c), COMMAND.load_reduce, COMMAND.reset, "load_reduce"),
    (lambda o: activate2(nl.add, o), nl.add, nl.bypass, "(add, add)"),
    (lambda v: activate2(op1=nl.bypass, reverse1=v), True, False, "reverse1"),
    (lambda d: nisa.exponential(t(d), t()), U32, I32, "dst"),
    (lambda a: nisa.tensor_reduce(col(), nl.add, t(), a), 0, 1, "partition axis"),
    (lambda a: nisa.tensor_reduce(t(), nl.add, s(32, 8, 8), a), 1, 2, "last free axes"),
    (lambda o: nisa.tensor_reduce(col(), o, t(), 1), nl.equal, nl.add, "nl.equal"),
    (lambda v: nisa.tensor_reduce(col(I32), nl.bitwise_or, t(I32), 1, v), True, False, "negate"),
    (lambda o: nisa.tensor_partition_reduce(s(1, 8), o, t()), nl.minimum, nl.maximum, "nl.minimum"),
    (lambda n: nisa.bn_stats(s(32, 6), s(32, n)), 513, 512, "512"),
    (lambda n: nisa.bn_aggr(s(32, 2), s(32, n)), 4, 6, "threes"),
    (lambda d: nisa.tensor_scalar_cumulative(t(), t(d), nl.add, nl.add, 0.0), I32, U16, "src is int32"),
    (lambda e: nisa.tensor_copy(t(), t(buffer=nl.psum), e), E.gpsimd, E.scalar, "not gpsimd"),
    (lambda d: nisa.tensor_copy(t(d), t(MX8)), U32, MX8, "packs four"),
    (lambda v: nisa.memset(t(MX8), v), 1, 0, "only to 0"),
    (lambda d: nisa.tensor_copy_predicated(t(), t(), t(d)), I32, U32, "predicate"),
    (lambda d: nisa.tensor_copy_predicated(t(), t(d), t(U8)), BF16, F32, "one dtype"),
    (lambda b: nisa.iota(t(buffer=b), [[1, 8]]), nl.psum, nl.sbuf, "sbuf"),
    (lambda n: nisa.iota(t(), [[1, n]]), 7, 8, "7 elements"),
    (lambda n: nisa.iota(t(), [[1, 1]] * n + [[1, 8]]), 4, 3, "5 dimensions"),
    (lambda v: nisa.iota(t(U32), [[1, 8]], v), 2**31, 2**31 - 1, "int32"),
    (lambda o: nisa.affine_select(t(), [[1, 8]], 0, t(), 0.0, o), nl.add, nl.less, "cmp_op"),
    (lambda d: nisa.select_reduce(t(), t(U8), t(d), 0.0), I32, BF16, "on_true"),
    (lambda d: nisa.select_reduce(t(), t(d), t(), 0.0), U32, U16, "predicate"),
    (lambda o: range_select(o), nl.not_equal, nl.equal, "comp_op1"),
    (lambda d: range_select(bound=d), I32, F32, "bound0"),
    (lambda v: range_select(on_false_value=v), 0.0, -3.4028235e38, "on_false_value"),
    (lambda n: nisa.max8(t(), s(32, n)), 7, 8, "8 to 16,384"),
    (lambda n: nisa.max8(s(1, 8), s(1, n)), 16385, 16384, "8 to 16,384"),
    (lambda d: nisa.nc_find_index8(t(d), t(), t()), I32, U16, "uint16 or uint32"),
    (lambda n: nisa.topk(t(BF16), t(U32), t(BF16), n), 129, 128, "n is 129"),
    (lambda d: nisa.topk(t(BF16), t(U32), t(d), 8), F32, BF16, "bfloat16"),
    (lambda n: nisa.nonzero_with_count(s(32, n, dtype=I32), t()), 8, 9, "9 elements"),
    (lambda n: nisa.sequence_bounds(s(n, 16), s(n, 8)), 2, 1, "must have 1"),
    (lambda d: nisa.nc_n_gather(t(), t(), t(d)), I32, U32, "uint32"),
    (lambda n: nisa.local_gather(s(32, 16 * n), t(), col(U16), n, 16), 3, 2, "num_elem_per_idx"),
    (lambda n: nisa.local_gather(s(n, 16), s(n, 8), s(n, 1, dtype=U16), 1, 16),
     24, 16, "multiple of 16"),
    (lambda n: nisa.nc_stream_shuffle(t(), t(), [n] * 32), 32, 31, "0 to 31"),
    (lambda p: nisa.nc_stream_shuffle(t(), s(128, 8)[p : p + 1], [0] * 32), 1, 96, "partition 1"),
    (lambda d: nisa.rng(t(d)), F32, U8, "dst is float32"),
    (lambda v: nisa.rand2(t(), 1.0, v), 1.0, 2.0, "min must be less"),
    (lambda v: nisa.dropout(t(), t(), v), 1.5, 1.0, "0 to 1"),
    (lambda n: nisa.rand_set_state(s(32, n, dtype=U32)), 24, 6, "6 elements"),
    (lambda n: nisa.set_rng_seed(s(n, 1, dtype=U32)), 2, 1, "src_seeds"),
    (lambda b: nisa.nc_matmul(tile((8, 8), F32, b), t(), t()), nl.sbuf, nl.psum, "psum"),
    (lambda b: nisa.nc_matmul(psum(), t(), t(buffer=b)), nl.psum, nl.sbuf, "moving is in psum"),
    (lambda n: nisa.nc_matmul(psum(128, 8), s(32, n), t()), 512, 128, "limit for trn3 is 128"),
    (lambda n: nisa.nc_matmul(psum(), t(), s(n, 8)), 16, 32, "contraction"),
    (lambda d: nisa.nc_matmul(psum(), t(BF16), t(d)), U8, nl.float16, "moving is uint8"),
    (lambda d: nisa.nc_matmul(psum(), t(), t(d)), BF16, nl.tfloat32, "the other"),
    (lambda d: nisa.nc_matmul(psum(), t(nl.float8_e4m3fn), t(d)), nl.float8_e4m3, nl.float8_e5m2, "mixed"),
    (lambda z: tiled((0, 0), z), (), (64, 128), "both"),
    (lambda z: tiled((0, 0), z), (48, 128), (32, 128), "48"),
    (lambda p: tiled(p, (64, 128)), (32, 0), (64, 0), "multiple"),
    (lambda n: tiled((0, 0), (32, 128), n), 64, 32, "tile_size"),
    (double_row, BF16, nl.float8_e4m3, "bfloat16"),
    (lambda n: double_row(depth=n), 1, 2, "(K / 2, 2"),
    (lambda n: double_row(tile_position=(0, 0), tile_size=(64, n)), 64, 128, "column tiling"),
    (lambda n: nisa.nc_transpose(s(n, 32), s(32, n)), 33, 32, "(32, 32)"),
    (lambda d: nisa.nc_transpose(psum(8, 32), t(d)), BF16, F32, "one dtype"),
    (lambda d: nisa.quantize_mx(s(32, 2, dtype=MX8), t(d), s(4, 2, dtype=U8)), F32, BF16, "src"),
    (lambda n: nisa.quantize_mx(s(64, 2, dtype=MX8), s(64, 8, dtype=BF16), s(n, 2, dtype=U8)), 8, 64, "36 partitions"),
    (matmul_mx, 7, 8, "even"),
    (lambda n: matmul_mx(partitions=n), 20, 32, "multiple of 32"),
    (lambda p: matmul_mx(start=p), 2, 12, "0, 4, 8, 12"),
    (lambda b: nisa.reciprocal(t(), tile((32, 8), F32, b) if b is nl.hbm else t()), nl.hbm, nl.sbuf, "private_hbm"),
    (lambda p: nisa.memset(s(128, 8)[p : p + 8], 0.0), 8, 96, "partition 8"),
    (lambda p: nisa.memset(s(128, 8)[p : p + 33], 0.0), 32, 64, "0 or 64"),
    (lambda p: nisa.memset(s(128, 8)[p : p + 65], 0.0), 32, 0, "start at 0."),
    (lambda n: nisa.memset(s(1, 3, 3, 3, 3, 3)[:, :2, :2, :2, :2, :n], 0.0), 2, 3, "5 free"),
    (lambda f: nisa.tensor_tensor(t(), gathered(), f(), nl.add), gathered, t, "data2"),
    (lambda f: nisa.reciprocal(t(), f()), gathered, t, ".indirect()"),
    (lambda e: nisa.tensor_copy(t(), gathered(), e), E.gpsimd, E.scalar, "not gpsimd"),
    (lambda b: nisa.activation(gathered(buffer=b), nl.exp, t()), nl.psum, nl.sbuf, "scatter"),
    (lambda p: nisa.tensor_copy(t(), placed(0).indirect(placed(p, U16), 8)), 32, 0, "start with src"),
]
WONT_COMPILE = [
    (lambda o: nisa.tensor_tensor(t(), t(), t(), o), nl.divide, nl.multiply, "reciprocal"),
    (lambda o: nisa.tensor_scalar(t(), t(), o, 2.0), nl.mod, nl.add, "nl.mod"),
    (lambda o: nisa.tensor_scalar(t(), t(), o, 2.0), nl.power, nl.add, "tensor_tensor"),
    (lambda d: nisa.tensor_scalar(t(U32), t(U32), nl.add, col(d)), U32, F32, "tensor_tensor"),
    (lambda d: nisa.tensor_scalar(t(U32), t(d), nl.bitwise_and, 1), I32, U32, ".view()"),
    (lambda n: nisa.tensor_scalar(t(), t(), nl.add, s(n, 1)), 1, 32, "one partition"),
    (lambda n: nisa.tensor_tensor(t(), t(), s(n, 8), nl.add), 1, 32, "one partition"),
    (lambda v: nisa.memset(t(I32), v), 2.5, 2, "Pass an int"),
]
# (kernel, the last target that refuses it, a word of the message)
BY_TARGET = [
    (lambda: nisa.activation(t(), nl.exp, t(), bias=1.0), "trn1", "scalar 1.0"),
    (lambda: nisa.activation(t(), nl.reciprocal, t(), bias=col()), "trn1", "no bias"),
    (lambda: nisa.tensor_copy(t(), t(), E.scalar), "trn1", "nl.copy"),
    (lambda: nisa.rng(t(U32), E.gpsimd), "trn1", "trn2 and later"),
    (lambda: nisa.rand_get_state(s(32, 6, dtype=U32)), "trn1", "trn2 and later"),
    (lambda: nisa.nonzero_with_count(s(32, 9, dtype=I32), t()), "trn1", "trn2 and later"),
    (lambda: tiled((0, 0), (32, 128)), "trn1", "row tile of 32"),
    (range_select, "trn1", "trn2 and later"),
    (double_row, "trn1", "double_row"),
    (lambda: nisa.tensor_scalar(t(), t(), nl.maximum, 0.0, engine=E.scalar), "trn2", "not maximum"),
    (lambda: nisa.tensor_scalar(t(), t(), nl.square, None), "trn2", "trn3"),
    (lambda: nisa.tensor_tensor(t(), t(), t(), nl.abs_max), "trn2", "trn3"),
    (lambda: nisa.exponential(t(), t()), "trn2", "trn3"),
    (lambda: nisa.rand2(t(), 0.0, 1.0), "trn2", "trn3"),
    (lambda: nisa.nc_matmul(psum(8, 513), t(), s(32, 513)), "trn2", "512"),
    (lambda: nisa.nc_matmul(psum(8, 1024)[:, 508:516], t(), t()), "trn2", "one PSUM bank"),
    (lambda: nisa.nc_matmul(psum(dtype=BF16), t(), t()), "trn2", "dst is bfloat16"),
    (lambda: nisa.nc_matmul(psum(), t(nl.float8_e4m3fn), t(BF16)), "trn2", "float8_e4m3fn"),
    (activate2, "trn2", "trn3"),
    (matmul_mx, "trn2", "trn3"),
]
# (kernel, the last NKI version that refuses it, a word of the message)
BY_VERSION = [
    (lambda: nisa.activation(t(), nl.exp, t(), engine=E.gpsimd), "0.6", "on GpSimd"),
    (lambda: nisa.tensor_scalar(t(U32), t(U32), nl.bitwise_xor, 2**31), "0.6", "2^31 - 1"),
    (lambda: nisa.memset(t(U32), 0xD2511F53), "0.6", "0xd2511f53"),
    (lambda: nisa.tensor_scalar(t(), t(), nl.relu, None), "0.3", "0.4"),
    (lambda: nisa.tensor_scalar_reduce(t(), t(), nl.add, 1.0, nl.add), "0.5", "reduce_res"),
    (lambda: nisa.topk(t(BF16), t(U32), t(BF16), 8), "0.5", "0.6"),
]
# fmt: on


def about(code, found):
    """A kernel here may also stray outside an old version's Python, or read an unset tile."""
    return [
        finding for finding in found if finding.code == code and "Python" not in finding.message
    ]


@pytest.mark.parametrize(
    ("code", "kernel", "wrong", "right", "word"),
    [("invalid-operand", *rule) for rule in INVALID]
    + [("wont-compile", *rule) for rule in WONT_COMPILE],
    ids=[rule[-1] for rule in INVALID + WONT_COMPILE],
)
def test_a_rule_and_its_corrected_twin(code, kernel, wrong, right, word):
    found = about(code, findings(lambda: kernel(wrong)))
    only(found, code, word)
    assert (found[0].severity, found[0].file) == ("error", __file__)
    assert findings(lambda: kernel(right)) == []


@pytest.mark.parametrize(("kernel", "target", "word"), BY_TARGET)
def test_what_a_later_chip_adds(kernel, target, word):
    only(findings(kernel, target=target), "invalid-operand", word)
    assert findings(kernel, target={"trn1": "trn2", "trn2": "trn3"}[target]) == []


@pytest.mark.parametrize(("kernel", "version", "word"), BY_VERSION)
def test_what_a_later_version_adds(kernel, version, word):
    def refusals(version):
        return [f for f in findings(kernel, nki_version=version) if f.file == __file__]

    only(refusals(version), "wont-compile", word)
    assert refusals(f"{float(version) + 0.1:.1f}") == []
