from unittest import mock

import datasets
import pytest
from huggingface_hub import HfApi, errors

from ddtree import DDTreeError
from tests.cli import write_jsonl
from tests.experiments.data.common import load, user

# As on the hub: id, config, split, and a row with the set's fields.
HUB = {
    "gsm8k": ("openai/gsm8k", "main", "test", {"question": "Q{x}", "answer": "no"}),
    "math500": ("HuggingFaceH4/MATH-500", "default", "test", {"problem": "Q{x}", "solution": "no"}),
    "aime24": ("HuggingFaceH4/aime_2024", "default", "train", {"problem": "Q{x}", "answer": "no"}),
    "aime25": ("MathArena/aime_2025", "default", "train", {"problem": "Q{x}", "answer": 1}),
    "humaneval": ("openai/openai_humaneval", "openai_humaneval", "test", {"prompt": "Q{x}", "test": "no"}),
    "mbpp": ("google-research-datasets/mbpp", "sanitized", "test", {"prompt": "Q{x}", "code": "no"}),
    "mtbench": ("HuggingFaceH4/mt_bench_prompts", "default", "train", {"prompt": ["Q{x}", "again"]}),
    "alpaca": ("tatsu-lab/alpaca", "default", "train", {"instruction": "Q{x}", "input": "in", "text": "no"}),
    "swebench": ("princeton-nlp/SWE-bench_Lite", "default", "test", {"problem_statement": "Q{x}"}),
}


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """`datasets` takes a folder in place of the hub's repository of the same name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def test_every_set_loads_through_datasets(tmp_path):
    for hub_id, config, split, row in HUB.values():
        (tmp_path / hub_id).mkdir(parents=True)
        write_jsonl(tmp_path / hub_id / "rows.jsonl", [row] * 3)
        files = f"[{{split: {split}, path: rows.jsonl}}]"
        card = f"---\nconfigs:\n- config_name: {config}\n  data_files: {files}\n---\n"
        (tmp_path / hub_id / "README.md").write_text(card)
    examples = load(sets=list(HUB), limit=2, turns=2)
    assert [example.source for example in examples] == [name for name in HUB for _ in range(2)]
    found = {example.source: example for example in examples}
    text = {name: example.prompt[0]["content"] for name, example in found.items()}
    for name in ("gsm8k", "math500", "aime24", "aime25"):
        assert text[name].startswith("Q{x}\n") and "step by step" in text[name] and "\\boxed{}" in text[name]
    assert "```python\nQ{x}\n```" in text["humaneval"] and "\nQ{x}\n" in text["swebench"]
    assert (text["mbpp"], text["alpaca"]) == ("Q{x}", "Q{x}\n\nin")
    assert (found["mtbench"].prompt, found["mtbench"].later_turns) == ([user("Q{x}")], ("again",))


def test_an_unknown_set_and_no_network():
    with pytest.raises(DDTreeError, match="unknown data set 'gsm9k'; choose from gsm8k"):
        load(sets=["gsm8k", "gsm9k"])
    with pytest.raises(DDTreeError, match=r"openai/gsm8k: .*hub can't be reached.*data\.path"):
        load(sets="gsm8k")


@pytest.mark.parametrize(
    ("status", "cause"), [(403, "HTTP status 403"), (503, "HTTP status 503"), (None, "can't be reached")]
)
def test_a_failed_download_says_what_to_do_next(monkeypatch, status, cause):
    def refuse(*_, **__):
        """As the hub's client fails when it has no copy to fall back on."""
        reason = ConnectionRefusedError()
        if status:
            reason = errors.HfHubHTTPError("no", response=mock.Mock(status_code=status, headers={}))
        raise errors.LocalEntryNotFoundError("no copy") from reason

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(HfApi, "hf_hub_download", refuse)
    with pytest.raises(DDTreeError, match=f"{cause}.*set data.path") as caught:
        load(sets="gsm8k")
    assert "load_dataset('openai/gsm8k', 'main', split='test').to_json(" in str(caught.value)


def test_a_seeded_sample_of_a_sorted_file_has_every_category(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"q{i}", "category": i // 10} for i in range(80)])

    def sample(**options):
        return [(example.prompt, example.fields["category"]) for example in load(file, chat=False, **options)]

    assert len({category for _, category in sample(limit=32)}) == 4
    assert len({category for _, category in sample(limit=32, shuffle=0)}) == 8
    assert sample(limit=8, shuffle=0) == sample(limit=32, shuffle=0)[:8] != sample(limit=8, shuffle=1)
    assert sorted(sample(shuffle=0)) == sorted(sample())


def test_sets_have_no_logged_answers():
    with pytest.raises(DDTreeError, match=r"data\.answers=logged needs data\.path"):
        load(sets="gsm8k", answers="logged")
