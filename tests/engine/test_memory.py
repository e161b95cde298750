import gc

import torch

from ddtree import Engine, SamplingParams
from tests.tiny import save_drafter, save_target


def held():
    """The number of live objects, and the bytes of live tensors."""
    gc.collect()
    objects = gc.get_objects()
    return len(objects), sum(o.nbytes for o in objects if type(o) is torch.Tensor)


def test_1000_requests_some_cancelled_leave_memory_flat(tmp_path):
    save_target(tmp_path / "target", "llama", num_hidden_layers=2)
    drafter = save_drafter(tmp_path / "drafter")
    engine = Engine.from_pretrained(tmp_path / "target", drafter, "ddtree", 4, batch_size=25, device="cpu")

    def serve(calls):
        for call in calls:
            prompts = [[3 + (call + i) % 90] * (1 + (i % 5 == 0) * (call % 8)) for i in range(50)]
            params = SamplingParams(max_tokens=3, seed=call)
            if call % 4 == 0:
                next(engine.as_completed(prompts, params))  # and the rest are dropped
            assert len(engine.generate(prompts, params)) == 50

    gc.freeze()  # leaves what other tests hold out of the counts
    try:
        serve(range(2))
        objects, size = held()
        serve(range(2, 22))
        later_objects, later_size = held()
    finally:
        gc.unfreeze()
    assert size > 0 and abs(later_size - size) < 4096  # The last round's longest path varies.
    assert later_objects - objects < 20
