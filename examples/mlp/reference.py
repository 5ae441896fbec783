#!/usr/bin/env python3
"""reference.py WEIGHTS OUT: writes random inputs, and PyTorch's outputs for the first GPT-2 MLP in WEIGHTS."""

import importlib
import sys

torch = importlib.import_module("torch")
files = importlib.import_module("safetensors.torch")

if len(sys.argv) != 3:
    sys.exit(__doc__)
device = "cuda" if torch.cuda.is_available() else "cpu"
tensors = files.load_file(sys.argv[1])
prefix = min(name.removesuffix("c_fc.weight") for name in tensors if name.endswith("c_fc.weight"))
up, up_bias, down, down_bias = (
    tensors[prefix + name].to(device, torch.float32)
    for name in ("c_fc.weight", "c_fc.bias", "c_proj.weight", "c_proj.bias")
)
inputs = torch.randn(8, up.shape[0], device=device)
outputs = torch.nn.functional.gelu(inputs @ up + up_bias, approximate="tanh") @ down + down_bias
files.save_file({"input": inputs.cpu(), "output": outputs.cpu()}, sys.argv[2])
