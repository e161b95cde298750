import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any import of one
    torch.set_num_threads(1)  # tiny tensors gain nothing from threads
