"""PyTorch's side of the multiply benchmark: reads a count on each line, and answers with the seconds taken."""

import importlib
import sys
import time

torch = importlib.import_module("torch")
side = int(sys.argv[1])
a, b, out = (torch.empty(side, side, dtype=torch.bfloat16, device="cuda").uniform_(-1, 1) for _ in range(3))
torch.matmul(a, b, out=out)
torch.cuda.synchronize()
print(torch.__version__, flush=True)
for line in sys.stdin:
    start = time.perf_counter()
    for _ in range(int(line)):
        torch.matmul(a, b, out=out)
    torch.cuda.synchronize()
    print(time.perf_counter() - start, flush=True)
