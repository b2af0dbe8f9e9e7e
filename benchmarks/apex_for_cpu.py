"""Copies apex out of a checkout, without its checks for CUDA tensors, so that its cases run on a CPU.

    python benchmarks/apex_for_cpu.py CHECKOUT FOLDER

Take NVIDIA/apex at e13873de, the last commit with amp, and put FOLDER on PYTHONPATH.
"""

import re
import shutil
import sys
from pathlib import Path

# For apex's own example, which names its device.
ON_THE_CPU = """
torch.nn.Module.cuda = lambda module: module
torch.randn = lambda *sizes, device=None, randn=torch.randn, **options: randn(*sizes, **options)
"""

source, target = (Path(argument, "apex") for argument in sys.argv[1:3])
shutil.copytree(source, target, ignore=shutil.ignore_patterns("transformer", "csrc", "test"))
for path in target.rglob("*.py"):
    text = re.sub(r"torch\.cuda\.(?=\w+Tensor)", "torch.", path.read_text())
    path.write_text(re.sub(r"\.is_cuda\b", ".is_cpu", text))
(target / "transformer.py").touch()  # that package needs apex's CUDA extensions
with (target / "__init__.py").open("a") as file:
    file.write(ON_THE_CPU)
