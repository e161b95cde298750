"""A drafter that was fine-tuned on a server's recording is served with the flags that training printed."""

import json
import shlex

from ddtree import Engine, SamplingParams
from tests.cli import run
from tests.drafters.common import save_random
from tests.serving.harness import DRAFTERS, greedy, prompt

YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=256)
TRAINING = ["steps=30", "save_every=30", "answers_per_step=2", "rows_per_answer=60", "learning_rate=0.04"]


def test_a_recording_trains_a_drafter_for_the_plugin_and_for_vllms_own_dflash(models, tmp_path, capsys):
    init = save_random(tmp_path / "init", rope_scaling=YARN, **DRAFTERS["windowed"])
    prompts = [prompt(5), prompt(11)]
    recording = dict(model=str(init), speculator_options=dict(record=str(tmp_path / "served")))
    with models.serve("dense", speculation=recording) as served:
        served.generate(prompts, greedy(10))
    target = models.target("dense")[0]
    job = [f"target.path={target}", f"train.init={init}", f"train.recording={tmp_path / 'served'}"]
    job += [f"train.{key}" for key in TRAINING]
    assert run("+experiment=train", *job, f"hydra.run.dir={tmp_path / 'run'}") == 0
    lines = capsys.readouterr().out.splitlines()
    plugin, stock = (json.loads(shlex.split(line)[1]) for line in lines if "  --speculative-config" in line)

    with models.serve("dense", speculation=plugin) as served:
        served.drafter = plugin["model"]
        served.check_greedy(prompts, 6)
        served.check_drafts()

    # vLLM's first token comes from the prompt's pass, so the engine starts after it.
    text = served.greedy(prompts[1], 10)
    engine = Engine.from_pretrained(target, stock["model"], "chain", device="cpu")
    (ours,) = engine.generate(text[:12], SamplingParams(max_tokens=9, temperature=0, ignore_eos=True))
    with models.serve("dense", None, speculative_config=stock) as served:
        (output,) = served.generate(prompts[1:], greedy(10))
        assert output.prompt_token_ids + list(output.outputs[0].token_ids) == text
        assert served.counter("spec_decode_num_drafts") == len(ours.accept_lengths) <= 3
