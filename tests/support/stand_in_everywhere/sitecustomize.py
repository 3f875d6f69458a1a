"""On PYTHONPATH, this gives every process of Camshaft a stand-in GPU.

In workers, the kernel that FAULTY_KERNEL names makes an illegal access, after which nothing works.
"""

import os
import sys

from camshaft import device_choice
from camshaft.system import gpus

gpus._may_have_gpus = lambda: True
gpus._probe = lambda visible: [gpus.Gpu("stand-in", "0", 8 << 30, (9, 0))]
device_choice.check_triton_can_build = lambda: None

if "camshaft.workers" in sys.orig_argv:
    from tests.support.stand_in_gpu import StandInGpu

    def fail(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def break_the_device(kernel, *_):
        if kernel.__name__ == os.environ.get("FAULTY_KERNEL"):
            gpu.finish = fail

    gpu = StandInGpu().__enter__()
    gpu.on_kernel = break_the_device
