"""Faults that people met on a compiler or a device, each a kernel with the fault and without.

They keep to the Python that every version's parser takes. `# <-` marks the line at fault.
"""

import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl

F32, BF16, I32 = nl.float32, nl.bfloat16, nl.int32


def sbuf(shape, dtype=F32):
    return nl.ndarray(shape, dtype, buffer=nl.sbuf)


def ones(shape, dtype=F32):
    return nl.ones(shape, dtype)


def psum(shape, dtype=F32):
    return nl.ndarray(shape, dtype, buffer=nl.psum)


def stored(tile):
    out = nl.ndarray(tile.shape, tile.dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(out, tile)
    return out


def drained(tile):
    copy = sbuf(tile.shape, tile.dtype)
    nisa.tensor_copy(copy, tile)
    return stored(copy)


def row_at(tensor, index):
    """Of a (32, 2, 32) tensor."""
    return tensor.ap([[64, 32], [1, 32]], scalar_offset=index, indirect_dim=1)


def first_column(value, dtype=I32, partitions=1):
    return nl.full((partitions, 1), value, dtype)


# Run-time offsets and device loops


def matmul_at_offset(x, bad):
    index, product = first_column(1), psum((32, 8))
    factor = row_at(nl.load(x), index) if bad else nl.load(row_at(x, index))
    nisa.nc_matmul(product, factor, ones((32, 8)))  # <-
    return drained(product)


def arithmetic_at_offset(x, bad):
    index, result = first_column(1), sbuf((32, 32))
    data = row_at(nl.load(x), index) if bad else nl.load(row_at(x, index))
    nisa.tensor_scalar(result, data, nl.add, 1.0)  # <-
    return stored(result)


def load_to_offset(x, bad):
    rows = nl.zeros(x.shape, F32)

    def body(i):
        if bad:
            nisa.dma_copy(row_at(rows, i), row_at(x, i))  # <-
        else:
            nisa.tensor_copy(row_at(rows, i), nl.load(row_at(x, i)))

    nl.fori_loop(0, 2, body)
    return stored(rows)


def skipping_in_a_loop(x, bad):
    total, outer = nl.zeros((32, 32), F32), sbuf((32, 32))

    def body(i):
        tile = sbuf((32, 32)) if bad else outer
        nisa.dma_copy(tile, row_at(x, i), oob_mode=nisa.oob_mode.skip)  # <-
        nisa.tensor_tensor(total, total, tile, nl.add)

    nl.fori_loop(0, 2, body)
    return stored(total)


def register_from_offset(x, bad):
    register, word = nisa.register_alloc(), first_column(1)
    if bad:
        word = nl.full((1, 4), 1, I32).ap([[4, 1], [1, 1]], scalar_offset=word, indirect_dim=1)
    nisa.register_load(register, word)  # <-
    return stored(nl.load(row_at(x, register)))


def negative_offset(x, bad):
    index, start = first_column(1 if bad else 0), -32 if bad else 0
    rows = x.ap([[64, 32], [1, 32]], start, scalar_offset=index, indirect_dim=1)  # <-
    return stored(nl.load(rows))


def transposing_at_offset(table, bad):
    rows = table.ap([[128, 16], [1, 128]], scalar_offset=first_column(0))
    turned = sbuf((128, 16), BF16)
    nisa.dma_transpose(turned, rows if bad else nl.load(rows))  # <-
    return stored(turned)


def storing_a_register(bad):
    register, tile = nisa.register_alloc(3), sbuf((1, 1), I32)
    if bad:
        nisa.register_store(tile, register)  # <-
    else:
        word = nl.ndarray((1, 1), I32, buffer=nl.private_hbm)
        nisa.register_store(word, register)
        nisa.dma_copy(tile, word)
    return stored(tile)


def index_arithmetic(x, bad):
    total = nl.zeros((32, 32), F32)

    def body(i):
        index = i * 1 + 0 if bad else i  # <-
        nisa.tensor_tensor(total, total, nl.load(row_at(x, index)), nl.add)

    nl.fori_loop(0, 2, body)
    return stored(total)


def loop_index_as_offset(x, bad):
    total = nl.zeros((32, 32), F32)
    for i in nl.dynamic_range(2) if bad else range(2):
        row = x.ap([[64, 32], [1, 32]], scalar_offset=i, indirect_dim=1) if bad else x[:, i]  # <-
        nisa.tensor_tensor(total, total, nl.load(row), nl.add)
    return stored(total)


def tile_outlives_loop(x, bad):
    tiles, result = [sbuf((32, 32))], sbuf((32, 32))

    def body(i):
        if bad:
            tiles[0] = sbuf((32, 32))
        nisa.dma_copy(tiles[0], row_at(x, i))

    nl.fori_loop(0, 2, body)
    nisa.tensor_copy(result, tiles[0])  # <-
    return stored(result)


# Engines and dtypes


def copy_with_bias(bad):
    result, bias = sbuf((32, 8)), first_column(2, F32, 32) if bad else 2.0
    nisa.activation(result, nl.copy, ones((32, 8)), bias=bias)  # <-
    return stored(result)


def floats_on_gpsimd(bad):
    tile, engine = ones((32, 8)), nisa.engine.gpsimd if bad else nisa.engine.vector
    nisa.tensor_tensor(tile, tile, tile, nl.add, engine)  # <-
    return stored(tile)


def comparing_on_gpsimd(bad):
    tile, engine = ones((32, 8)), nisa.engine.gpsimd if bad else nisa.engine.vector
    nisa.tensor_tensor(tile, tile, tile, nl.equal, engine)  # <-
    return stored(tile)


def scaling_on_gpsimd(bad):
    tile, engine = ones((32, 8)), nisa.engine.gpsimd if bad else nisa.engine.vector
    nisa.tensor_scalar(tile, tile, nl.multiply, 2.0, engine=engine)  # <-
    return stored(tile)


def narrow_matmul(bad):
    tile = ones((32, 32), BF16 if bad else F32)
    return drained(nl.matmul(tile, tile, transpose_x=True))  # <-


def double_row(bad):
    pairs, product = ones((32, 2, 4 if bad else 16), nl.float8_e5m2)[:, :, 0:4], psum((4, 4))
    nisa.nc_matmul(product, pairs, pairs, perf_mode=nisa.matmul_perf_mode.double_row)  # <-
    return drained(product)


def reducing_integers(bad):
    data, total = ones((32, 8), I32 if bad else F32), sbuf((32, 1))
    nisa.tensor_scalar_reduce(sbuf((32, 8)), data, nl.equal, 1.0, nl.add, total)  # <-
    return stored(total)


def reducing_to_integers(bad):
    total = sbuf((32, 1), I32 if bad else F32)
    nisa.tensor_scalar_reduce(sbuf((32, 8)), ones((32, 8)), nl.equal, 1.0, nl.add, total)  # <-
    return stored(total)


def integer_column(bad):
    column = ones((32, 1), nl.uint32 if bad else F32)
    return stored(nl.add(ones((32, 8), nl.uint32), column))  # <-


def filling_psum(bad):
    tile = psum((32, 8), BF16 if bad else F32)
    nisa.memset(tile, 0.0)  # <-
    return drained(tile)


def whole_float_into_integers(bad):
    tile = sbuf((32, 8), I32)
    nisa.memset(tile, 2.0 if bad else 2)  # <-
    return stored(tile)


def engine_as_a_number(bad):
    tile = sbuf((32, 8))
    nisa.memset(tile, 1.0, 5 if bad else nisa.engine.vector)  # <-
    return stored(tile)


def tiny_rsqrt(bad):
    tile = nl.full((32, 8), 2.0**-80, F32)
    if bad:
        nisa.activation(tile, nl.rsqrt, tile)  # <-
    return stored(tile if bad else nl.rsqrt(tile))


def huge_sqrt(bad):
    tile = nl.full((32, 8), 2.0**100, F32)
    return stored(nl.sqrt(tile) if bad else nl.multiply(tile, nl.rsqrt(tile)))  # <-


# Partitions, shapes and alignment


def upper_half(tile, in_place):
    if in_place:
        return tile[32:64]
    copy = sbuf((32, tile.shape[1]))
    nisa.tensor_copy(copy, tile[32:64])
    return copy


def unequal_bases(bad):
    tile, result = ones((64, 8)), sbuf((32, 8))
    nisa.tensor_tensor(result, tile[0:32], upper_half(tile, bad), nl.multiply)  # <-
    return stored(result)


def unequal_bases_of_three(bad):
    tile, weights = ones((32, 8)), upper_half(ones((64, 1)), bad)
    nisa.scalar_tensor_tensor(tile, tile, nl.multiply, weights, nl.add, tile)  # <-
    return stored(tile)


def deep_selection(bad):
    tile = ones((32, 2, 2, 8) if bad else (32, 32))
    nisa.affine_select(tile, [[1, 32]], -1, tile, 0.0)  # <-
    return stored(tile)


def constant_bias(bad):
    result = sbuf((32, 8))
    nisa.activation(result, nl.relu, ones((32, 8)), 1.0 if bad else ones((32, 1)))  # <-
    return stored(result)


def long_reduction(bad):
    data, total = ones((1, 16400 if bad else 16384), BF16), sbuf((1, 1))
    nisa.activation_reduce(sbuf(data.shape, BF16), nl.square, data, nl.add, total)  # <-
    return stored(total)


def choosing_a_number(bad):
    tile = ones((32, 8))
    return stored(nl.where(ones((32, 8), nl.uint8), -1.0 if bad else tile, tile))  # <-


def transposing_to_bfloat16(bad):
    turned = psum((32, 32), BF16 if bad else F32)
    nisa.nc_transpose(turned, ones((32, 32), BF16), nisa.engine.tensor)  # <-
    return drained(turned)


def replacing_with_places(x, bad):
    data, top, places = nl.load(x[:, 0]), sbuf((32, 8)), sbuf((32, 8), nl.uint32)
    nisa.max8(top, data)
    if not bad:
        nisa.nc_find_index8(places, data, top)
    nisa.nc_match_replace8(sbuf((32, 32)), data, top, 0.0, places if bad else None)  # <-
    return stored(places)


def top_of_odd_columns(bad):
    values, source = sbuf((16, 8), BF16), ones((16, 3 if bad else 4), BF16)
    nisa.topk(values, sbuf((16, 8), nl.uint32), source, 48)  # <-
    return stored(values[0:8, 0:1])


def quantizing_with_a_stride(bad):
    wide, packed = ones((32, 64), BF16), sbuf((32, 8), nl.float8_e5m2_x4)
    source = wide[:, 0:64:2] if bad else wide[:, 0:32]
    nisa.quantize_mx(packed, source, sbuf((32, 8), nl.uint8))  # <-
    return stored(packed.view(nl.uint32))


def stride_of_a_part(x, bad):
    half = nl.load(x)[:, 1]
    return stored(half.ap([[32 if bad else 64, 16], [1, 32]], 16 * (32 if bad else 64)))  # <-


# DMA


def transposing_narrow_rows(bad):
    heads = 8 if bad else 16
    result = sbuf((128, 4, heads), BF16)
    nisa.dma_transpose(result, ones((heads, 4, 128), BF16))  # <-
    return stored(result)


def transposing_to_an_odd_start(bad):
    part = sbuf((128, 32), BF16)[:, nl.ds(4 if bad else 16, 16)]
    nisa.dma_transpose(part, ones((16, 128), BF16))  # <-
    return stored(part)


def transposing_with_a_stride(bad):
    wide, result = ones((16, 256), BF16), sbuf((128, 16), BF16)
    nisa.dma_transpose(result, wide[:, 0:256:2] if bad else wide[:, 0:128])  # <-
    return stored(result)


def transposing_narrow_gathered_rows(table, bad):
    width = 64 if bad else 128
    rows = table.ap([[128, 16], [1, width]], vector_offset=first_column(1, nl.uint32, 16))
    result = sbuf((width, 16), BF16)
    nisa.dma_transpose(result, rows)  # <-
    return stored(result)


def skipping_transpose(table, bad):
    rows = table.ap([[128, 16], [1, 128]], scalar_offset=first_column(0))
    result, mode = ones((128, 16), BF16), nisa.oob_mode.skip if bad else nisa.oob_mode.error
    nisa.dma_transpose(result, rows, oob_mode=mode)  # <-
    return stored(result)


def transposing_a_tile(table, bad):
    turned = sbuf((128, 16), BF16)
    nisa.dma_transpose(turned, nl.load(table) if bad else table)  # <-
    return stored(turned)


def skipping_additions(bad):
    """Each core adds to its own columns of 16 rows. The last 8 of its 24 terms are unused."""
    sums = nl.ndarray((16 if bad else 24, 16), F32, buffer=nl.shared_hbm)
    index, start = sbuf((24, 1), I32), 8 * nl.program_id(0)
    nisa.dma_copy(sums[:, start : start + 8], nl.zeros((sums.shape[0], 8), F32))
    nisa.iota(index, [[0, 1]], 0, 1)
    rows = sums.ap([[16, 24], [1, 8]], start, vector_offset=index)
    nisa.dma_compute(rows, [rows, ones((24, 8))], nl.add, oob_mode=nisa.oob_mode.skip)  # <-
    return sums


def gathering_past_a_row(table, bad):
    rows, index = table if bad else table.reshape((4, 512)), first_column(0, I32, 16)
    tile = sbuf((16, 512), BF16)
    nisa.dma_copy(tile, rows.ap([[512, 16], [1, 512]], vector_offset=index))  # <-
    return stored(tile)


def gathering_within_hbm(table, bad):
    rows = table.ap([[128, 16], [1, 128]], vector_offset=first_column(1, I32, 16))
    out = nl.ndarray(rows.shape, BF16, buffer=nl.shared_hbm)
    nisa.dma_copy(out, rows if bad else nl.load(rows))  # <-
    return out


def far_rows(huge, bad):
    """Of a (128, 2^24 + 64) float32 tensor."""
    return stored(nl.load(huge[127:128, -8:] if bad else huge[126:127, -8:]))  # <-


def long_rows(huge, bad):
    return stored(nl.load(huge[0 : 128 if bad else 64, 0:8]))  # <-


def zeros_in_hbm(bad):
    return nl.zeros((32, 8), F32, buffer=nl.shared_hbm) if bad else stored(ones((32, 8)))  # <-


# Two cores, collectives, and names that came later


def swapping_on_gpsimd(bad):
    shape, other = (8 if bad else 16, 8), 1 - nl.program_id(0)
    mine, theirs = nl.full(shape, other, F32), sbuf(shape)
    nisa.sendrecv(mine, theirs, other, other, 0, nisa.dma_engine.gpsimd_dma)  # <-
    out = nl.ndarray((2, shape[0], 8), F32, buffer=nl.shared_hbm)
    nisa.dma_copy(out[other], theirs)
    return out


def barrier_on_a_tile(bad):
    out, tile = nl.ndarray((2, 32, 8), F32, buffer=nl.shared_hbm), ones((32, 8))
    nisa.dma_copy(out[nl.program_id(0)], tile)
    nisa.core_barrier(tile if bad else out, (0, 1))  # <-
    return out


def lone_barrier(bad):
    out = stored(ones((32, 8)))
    if bad:
        nisa.core_barrier(out, 0)  # <-
    return out


def reducing_on_chip(x, group, bad):
    memory = nl.sbuf if bad else nl.private_hbm
    mine = nl.ndarray((32, 32), F32, buffer=memory, name="mine")
    total = nl.ndarray((32, 32), F32, buffer=memory, name="total")
    nisa.dma_copy(mine, x[:, 0])
    ncc.all_reduce([mine], [total], group, nl.add)  # <-
    return stored(total)


def reducing_narrow_tiles(x, group, bad):
    mine = nl.load(x[:, 0, 0 : 2 if bad else 4])
    total = sbuf(mine.shape)
    ncc.all_reduce([mine], [total], group, nl.add)  # <-
    return stored(total)


def gathering_large_tiles(x, group, bad):
    width = 2048 if bad else 1024
    everything = sbuf((128, 4 * width))
    ncc.all_gather([ones((128, width))], [everything], group, 1)  # <-
    return stored(everything[:, 0:8])


def named_collective(x, group, bad):
    total = sbuf((32, 32))
    ncc.all_reduce([nl.load(x[:, 0])], [total], group, nl.add, name="sum" if bad else None)  # <-
    return stored(total)


def size_in_bytes(bad):
    width = nl.tile_size.psum_bank_fmax if bad else nl.tile_size.psum_fmax  # <-
    return stored(ones((32, width)))


def printing_a_vector(x, bad):
    nl.device_print("x", x[0, 0] if bad else x[0])  # <-
    return stored(nl.load(x))


def copying_from_offset(x, bad):
    result = sbuf((32, 32))
    nisa.dma_copy(result, row_at(nl.load(x) if bad else x, first_column(1)))  # <-
    return stored(result)


def integers_across_partitions(bad):
    top = sbuf((1, 1), I32 if bad else F32)
    nisa.tensor_partition_reduce(top, nl.maximum, ones((32, 1), top.dtype))  # <-
    return stored(top)


def short_column_of_topk(table, bad):
    k = 26 if bad else 32
    best, places = sbuf((16, k), BF16), sbuf((16, k), nl.uint32)
    nisa.topk(best, places, nl.load(table), 2048)
    out = nl.ndarray((16, 2), BF16, buffer=nl.shared_hbm)
    nisa.dma_copy(out, best[:, 0:2])  # <-
    return out


def crowded_psum_bank(bad):
    second = nl.ndarray((32, 32), F32, buffer=nl.psum, address=(0, 256 if bad else 512))  # <-
    nisa.nc_matmul(second, ones((32, 32)), ones((32, 32)), accumulate=False)
    return drained(second)


def half_a_tile_in_a_loop(bad):
    total = ones((32, 4))

    def body(i):
        tile = nl.ndarray((32, 8), F32, buffer=nl.sbuf)  # <-
        nisa.memset(tile[:, 0 : 4 if bad else 8], 1.0)
        nisa.tensor_tensor(total, total, tile[:, 0:4], nl.add)

    nl.fori_loop(0, 2, body)
    return stored(total)


def sum_without_keepdims(bad):
    return stored(nl.sum(ones((32, 8)), axis=1, keepdims=not bad))  # <-
