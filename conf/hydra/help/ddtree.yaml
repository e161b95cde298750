defaults:
  - default

app_name: ddtree
template: |
  Compare a speculation tree with its baselines on the same prompts.

  usage: python -m ddtree.run [+experiment=NAME] [KEY=VALUE ...]

  Studies (+experiment=NAME):
  ${presets:studies}

  Models (+experiment=NAME, or with a study '+experiment=[NAME,sweep]'):
  ${presets:models}

  Common overrides:
    target.path=ID_OR_FOLDER    the model; also target.revision, target.device and target.dtype
    drafter.path=ID_OR_FOLDER   its drafter, or ngram, or null; also drafter.block_size
    tree=NAME                   ${choices:tree}
    tree.budget=63              drafted nodes per round; tree.width caps the candidates per position
    tree.name=my_trees.Entropy  a builder of your own, by its import path
    'baselines=[plain,chain]'   what runs beside the tree
    data.path=FILE              JSONL, JSON, CSV, TSV, Parquet or text; data.field names the field
    'data.sets=[gsm8k,mtbench]' benchmarks from the hub
    data.limit=20               rows per file or set; data.shuffle=0 draws them at random
    data.chat=false             raw text, without the chat template
    data.chat_template_kwargs.enable_thinking=false
    sampling.max_tokens=256     also temperature, top_p, top_k, min_p, seed and the penalties
    batch_size=8                prompts decoded at once
    hydra.run.dir=FOLDER        where results go; the same command resumes a run there

  Benchmarks of ddtree itself (+experiment=NAME):
  ${presets:benchmarks}

  --cfg job prints every key with its value, and --hydra-help lists Hydra's flags.
