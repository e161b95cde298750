# @package _global_
# Fit the shipped general scorer again, and judge it on each pair with that pair left out.
defaults: [fit, _self_]
study: general_scorer

data:
  shuffle: 0
fit:
  prompts: 108
  steps: 8000
scorer:
  budgets: [7, 15, 63]
  samplings:
    greedy: {temperature: 0.0}
    temperature 1: {temperature: 1.0}
    temperature 0.6: {temperature: 0.6, top_p: 0.95, top_k: 20}
  pairs:  # `prompts` are fitted on with each sampling, and `limit` of each data set are judged
    shipped:
      target: &small HuggingFaceTB/SmolLM2-135M-Instruct
      drafter: shipped:smollm2-135m-dflash
      block_size: 16
      prompts: 36
      limit: 24
    135M for 360M:
      {target: &medium HuggingFaceTB/SmolLM2-360M-Instruct, drafter: *small, block_size: 16, prompts: 16, limit: 6}
    360M for 135M: {target: *small, drafter: *medium, block_size: 8, prompts: 8, limit: 3}
    135M for 1.7B: {target: HuggingFaceTB/SmolLM2-1.7B-Instruct, drafter: *small, block_size: 12, prompts: 6, limit: 3}
  documents:  # long texts that none of these models wrote
    folder: .  # a checkout of ddtree
    patterns: ["docs/*.md", "ddtree/**/*.py"]
    drafter: *small
    block_size: 16
    stretches: 16
  stand_in_texts: 96  # that are judged; a quarter as many are fitted on
  stand_ins:  # real DFlash drafters' curves
    # github.com/lukaLLM/DFlash_Qwen3.6_27B_LlamaCPP
    27B: [.827, .624, .461, .34, .253, .191, .144, .11, .086, .067, .053, .042, .034, .026, .02]
    # github.com/tranphuc15122004/Guided-DFlash
    4B: [.887, .747, .62, .526, .447, .378, .323, .282, .243, .208, .18, .152, .129, .108, .09]
