defaults:
  - _self_
  - target: smollm2_135m
  - drafter: smollm2_135m
  - tree: adaptive
  - data: builtin
  - sampling: greedy
  - override hydra/help: ddtree
  - override hydra/job_logging: disabled
  - override hydra/hydra_logging: disabled

study: compare  # the module of ddtree.experiments that runs
baselines: [plain, chain]
batch_size: 1
published: null  # figures to print beside ours: qwen35_2b or qwen3_8b
split_by: null  # fields of the prompt rows to split results by; null is known categories with a few values

recordings:  # what sweeps replay; runs share it
  folder: outputs/recordings
  batch_size: 32  # prompts continued at once

hydra:
  run:  # with microseconds, so that runs that are started together get a folder each
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  output_subdir: null  # Hydra would overwrite it before a resume is checked; run.json holds the config
  job:
    chdir: false
  # A program that starts a run in its own process keeps its loggers.
  job_logging: {disable_existing_loggers: false}
  hydra_logging: {disable_existing_loggers: false}
  callbacks:
    compare_jobs:
      _target_: ddtree.run.CompareJobs
