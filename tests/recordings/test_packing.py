import pytest
import torch

from ddtree import Lattice
from ddtree.recordings.packing import pack, unpack


def lattice(states=1, width=64, dtype=torch.float32):
    """Tokens are about as uneven as words are: the n-th is likely in proportion to 1 / n."""
    torch.manual_seed(0)
    logits = 20 - 1.5 * torch.arange(1, 2001).log() + torch.randn(40, 5, states, 2000)
    every = logits.to(dtype).float().log_softmax(-1)
    logq, columns = every.topk(width)
    return Lattice(columns * 120, logq, columns % states, -(every * every.exp()).sum(-1))


def assert_same_bits(before):
    after = unpack(pack(before))
    for name, column in vars(before).items():
        own = getattr(after, name)
        assert own is None if column is None else (own.dtype, own.shape) == (column.dtype, column.shape)
        assert column is None or own.numpy().tobytes() == column.numpy().tobytes(), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("states", "width"), [(1, 64), (1, 1), (17, 16)])
def test_every_bit_comes_back(states, width, dtype):
    assert_same_bits(lattice(states, width, dtype))
    assert_same_bits(lattice(states, width, dtype).narrow(3))


def test_absent_edges_extreme_values_and_a_users_unsorted_edges_come_back():
    odd = lattice(states=3, width=6)
    odd.logq[0, 0, 0] = -torch.inf
    odd.logq[0, 1, 0, 2:] = -torch.inf
    odd.logq[1, 0, 0] = torch.tensor([0.0, -0.0, -1e-42, -1e5, -3e38, -torch.inf])
    odd.logq[2, 0, 0] = torch.tensor([-torch.inf, -9.0, -1.0, -3e38, 0.0, -2.0])
    odd.next.random_(300)
    assert_same_bits(Lattice(odd.tokens, odd.logq, odd.next))


@pytest.mark.parametrize(("dtype", "most"), [(torch.bfloat16, 2), (torch.float32, 3.6)])
def test_an_edge_takes_a_fraction_of_format_1s_ten_bytes(dtype, most):
    edges = lattice(dtype=dtype)
    assert sum(stream.nbytes for stream in pack(edges).values()) < most * edges.tokens.numel()
