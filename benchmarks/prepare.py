"""`python -m benchmarks.prepare WORKLOAD FOLDER` writes a workload there, and prints the device's name."""

import os
import sys
from pathlib import Path

import torch

from benchmarks.workloads import WORKLOADS

if __name__ == "__main__":
    WORKLOADS[sys.argv[1]].write(Path(sys.argv[2]))
    on_gpu = torch.cuda.is_available()
    print(torch.cuda.get_device_name() if on_gpu else f"{len(os.sched_getaffinity(0))} CPU cores")
