path: shipped:smollm2-135m-dflash  # a hub id or a folder
block_size: null  # the checkpoint's
