import pytest

import workbench as wb

import nki
import nki.language as nl

torch = pytest.importorskip("torch")


@nki.jit
def copy(x):
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    nl.store(out, nl.load(x))
    return out


def copied_in_place(x):
    out = torch.zeros_like(x)
    for _ in range(2):
        wb.run(lambda x, out: nl.store(out, nl.load(x)), x, out)
    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("call", [copy, lambda x: wb.run(copy, x).output, copied_in_place])
def test_backward_through_a_kernel_raises_and_says_how_to_wrap_it(call, dtype):
    x = torch.ones(8, 8, dtype=dtype, requires_grad=True)
    total = (call(x) + x).sum()
    assert total == 128
    with pytest.raises(RuntimeError, match=r"no backward pass.*torch\.autograd\.Function"):
        total.backward()


def test_a_wrapped_kernel_and_a_detached_argument_are_left_alone():
    class Copy(torch.autograd.Function):
        forward = backward = staticmethod(lambda context, x: copy(x))

    x = torch.ones(8, 8, requires_grad=True)
    (Copy.apply(x) + copy(x.detach()) + x).sum().backward()
    assert (x.grad == 2).all()
