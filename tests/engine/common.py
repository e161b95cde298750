import torch

from ddtree import Engine, SamplingParams
from tests.tiny import Oracle

PROMPTS = [[11, 12, 13, 14, 15, 16, 17, 18, 19], [20], [30, 31, 32]]
GREEDY = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True)


def tokens_of(outputs):
    return [output.token_ids for output in outputs]


def oracle_for(outputs):
    return Oracle([one.prompt_token_ids + one.token_ids for output in outputs for one in output.outputs])


def with_oracle(target, params, prompts=PROMPTS, **options):
    """Plain outputs, and those of a tree in which the true token is often not the first candidate."""
    plain = Engine(target).generate(prompts, params)
    options = {"tree": "ddtree", "budget": 60, "batch_size": 2, "prefill_chunk": 4} | options
    return plain, Engine(target, drafter=oracle_for(plain), **options).generate(prompts, params)


class Hinted:
    """Runs a real drafter and keeps its drafts, but offers the oracle's, so that deep paths are accepted."""

    def __init__(self, drafter, outputs):
        self.drafter, self.oracle, self.drafts = drafter, oracle_for(outputs), []
        self.taps, self.block_size, self.depth = drafter.taps, drafter.block_size, drafter.depth

    def new_state(self, *arguments):
        return self._hinted(self.drafter.new_state(*arguments))

    def _hinted(self, state):
        draft = state.draft

        def hinted_draft(history, width):
            own = draft(history, width)
            for slot, position in enumerate(history.position.tolist()):
                if position:
                    self.drafts.append((history.tokens[slot, : position + 1].clone(), own.logq[slot]))
            return self.oracle.draft(history, width)

        state.draft = hinted_draft
        return state

    def check_drafts(self, target, every=1):
        """Each draft from the caches equals one computed from its text alone."""
        assert self.drafts
        for text, logq in self.drafts[::every]:
            taps = target.read(text, self.taps)[1]
            anchor = torch.tensor([len(text) - 1])
            fresh = self.drafter.lattices_at(text, taps, anchor, self.block_size, logq.shape[-1])
            torch.testing.assert_close(logq, fresh.logq[0], atol=1e-3, rtol=0)


class HintedOnPages(Hinted):
    def new_paged_state(self, *arguments):
        return self._hinted(self.drafter.new_paged_state(*arguments))
