path: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub id or a folder
revision: null  # a branch, tag or commit on the hub
device: auto
dtype: auto  # float32 on a CPU, bfloat16 on a GPU
kernels: auto  # triton on a GPU, numba or torch on a CPU
cuda_graphs: true
backend: engine  # or vllm, or auto for vLLM where it is installed; see docs/experiments.md
vllm: {}  # engine arguments, as in target.vllm.tensor_parallel_size=2
