path: shipped:smollm2-135m-dflash  # a hub id, a folder, or ngram
revision: null  # a branch, tag or commit on the hub
block_size: null  # the checkpoint's
min_confidence: 0.0  # DSpark: end a path where its confidence head says less
head: null  # the adaptive tree's: a file, unfitted, or null for the one beside the drafter
shortlist: null  # a file of the tokens that it may draft, or null for the one beside the drafter
