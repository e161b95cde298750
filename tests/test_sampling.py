import json

import numpy as np
import pytest

from ddtree import DDTreeError, SamplingParams
from ddtree.files import sha256_of
from ddtree.sampling import continuation_settings


@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"max_tokens": 0},
        {"top_k": 1.5},
        {"seed": "1"},
        {"ignore_eos": "false"},
    ],
)
def test_bad_settings_are_refused_by_name(bad):
    with pytest.raises(DDTreeError, match=next(iter(bad))):
        SamplingParams(**bad)


@pytest.mark.parametrize(
    "bad",
    [
        {"stop": ""},
        {"stop": [1]},
        {"n": 0},
        {"n": 2, "temperature": 0},
        {"logprobs": -2},
        {"logit_bias": {"the": 1}},
        {"logit_bias": {3: float("nan")}},
        {"min_tokens": 17},
        {"bad_words": ["no"]},
        {"prompt_logprobs": 1},
    ],
)
def test_bad_or_missing_settings_of_vllm_are_named(bad):
    with pytest.raises(DDTreeError, match=rf"\b{next(iter(bad))}\b"):
        SamplingParams(**bad)


def test_numpy_numbers_are_read():
    given = SamplingParams(np.int32(4), np.float32(0.5), seed=np.int64(3), stop_token_ids=[np.int64(2)])
    plain = SamplingParams(4, 0.5, seed=3, stop_token_ids=[2])
    assert sha256_of(continuation_settings(given)) == sha256_of(continuation_settings(plain))


def test_settings_keep_the_digests_of_format_1():
    params = SamplingParams(temperature=0, seed=1, stop=[], logit_bias={}, logprobs=5)
    assert sha256_of(continuation_settings(params))[:20] == "d03a23d30695de56b489"


@pytest.mark.parametrize("setting", [{"stop": "x"}, {"n": 2}, {"logit_bias": {"3": 1}}, {"min_tokens": 1}])
def test_a_setting_that_changes_the_text_is_in_its_identity(setting):
    params = SamplingParams(**setting)
    stored = json.loads(json.dumps(continuation_settings(params)))
    assert stored == continuation_settings(params) != continuation_settings(SamplingParams())
    assert SamplingParams(**stored) == params
