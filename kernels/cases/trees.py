"""Cases of the kernels that build a tree from a lattice and walk it."""

from .maker import Arguments, Maker, case


@case()
def best_prefixes(make: Maker) -> Arguments:
    shape = make.shape
    size = make.batch, max(1, shape.max_depth), shape.states, shape.width
    logq = make.integers(64, *size).float() / -16  # coarse, so that there are ties
    tokens = make.integers(1000, *size)
    next_state = make.integers(shape.states, *size)
    anchor = make.integers(1000, make.batch)
    return *(part.to(make.device) for part in (tokens, logq, next_state, anchor)), shape.size - 1


@case()
def ancestor_mask(make: Maker) -> Arguments:
    return make.tree[0].to(make.device), make.shape.max_depth


@case()
def accept_walk(make: Maker) -> Arguments:
    # Most tokens are 0, so that walks go deep and siblings tie.
    tokens, drawn = (make.integers(8, 2, make.batch, make.shape.size) // 7).to(make.device)
    return tokens, make.tree[0].to(make.device), drawn, make.shape.max_depth
