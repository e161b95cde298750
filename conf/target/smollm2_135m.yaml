path: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub id or a folder
device: auto
dtype: auto  # float32 on a CPU, bfloat16 on a GPU
kernels: auto  # triton on a GPU, numba or torch on a CPU
cuda_graphs: true
