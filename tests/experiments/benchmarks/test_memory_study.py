import json

from ddtree.experiments.benchmarks.memory import study
from tests.cli import run


def test_each_job_runs_its_prompts_and_is_compared_with_its_baseline(tmp_path, monkeypatch, capsys):
    jobs = []

    def in_this_process(settings, job):
        jobs.append((job.prompt_lengths, job.recording))
        found = study.measure(settings, job)
        assert found.whole > found.added
        return study.Peak(whole=2**20 * len(jobs), added=2**19 * len(jobs) ** 2, device=found.device)

    monkeypatch.setattr(study, "_in_new_process", in_this_process)
    sizes = ["long_tokens=90", "short_prompts=2", "short_tokens=5", "recorded_tokens=40", "repeats=1"]
    overrides = ["sampling.max_tokens=2", "target.device=cpu", *(f"memory.{size}" for size in sizes)]
    assert run("+experiment=memory", f"hydra.run.dir={tmp_path}", *overrides) == 0
    assert jobs == [([90], False), ([5, 5, 90], False), ([40], False), ([40], True)]
    assert len(json.loads((tmp_path / "memory.json").read_text())["peaks"]) == 4
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("recording the same"))
    assert line.split()[-4:] == ["4.00", "8.00", "1.33", "1.78"]
