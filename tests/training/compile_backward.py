"""`python -m tests.training.compile_backward CAPABILITY`: compiles the training kernels at the published widths.

Prints each kernel's shared memory, and fails if one needs more than that GPU has.
"""

import sys

import torch

from fleetlm.hub_kernels.experts.differentiable import differentiable_experts
from fleetlm.hub_kernels.loss.kernel import cross_entropy_triton
from tests.gpu.test_expert_gradients import CASES
from tests.kernels.compile_only import HARDWARE, compiling_for
from tests.training.expert_cases import ExpertCase

if __name__ == "__main__":
    capability = int(sys.argv[1])
    with compiling_for(capability) as compiled:
        for layout, *options in CASES.values():
            if layout != "fp8" or capability >= 89:
                case = ExpertCase("meta", torch.bfloat16, layout, *options)
                case.results(differentiable_experts(case.x, case.ids, case.weights, case.experts))
        logits = torch.empty(8, 201088, dtype=torch.bfloat16, device="meta")
        cross_entropy_triton(logits, torch.empty(8, dtype=torch.long, device="meta"), 1.0)
    for kernel in compiled.values():
        print(kernel.name, kernel.metadata.shared)
    sys.exit(any(kernel.metadata.shared > HARDWARE[capability].shared_bytes for kernel in compiled.values()))
