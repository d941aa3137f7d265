"""Small legacy kernels with the mechanisms behind times that others measured on devices."""

import workbench as wb

import neuronxcc.nki.isa as nisa
import neuronxcc.nki.language as nl


def test_a_transposed_bfloat16_tile_is_multiplied_as_bfloat16():
    def product(a, b):
        out = nl.ndarray((128, 128), dtype=nl.float32, buffer=nl.shared_hbm)
        flipped = nisa.nc_transpose(nl.load(a), dtype=nl.bfloat16)
        nl.store(out, nl.copy(nisa.nc_matmul(flipped, nl.load(b))))
        return out

    x = wb.Spec((128, 128), "bfloat16")
    matmul = [i for i in wb.estimate(product, x, x, target="trn1").trace if i.op == "nc_matmul"][-1]
    assert [region.dtype for region in matmul.reads] == ["bfloat16", "bfloat16"]
