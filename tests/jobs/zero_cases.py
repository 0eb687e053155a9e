"""The ways to train under DeepSpeed that are tested. Each runs on 2 ranks, with clipping."""

from typing import NamedTuple

BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 7, "loss_scale_window": 1}}  # It grows as training goes on.
WIDE = BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}
AUTOCAST = {"torch_autocast": {"enabled": True, "dtype": "float16"}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
STEPS = 3


class Case(NamedTuple):
    stage: int
    micro_batches: int = 1
    steps_inside: bool = False  # Whether engine.step() is inside the block.
    types: dict | None = None
    zero: dict | None = None

    def config(self):
        zero = {"stage": self.stage, "stage3_param_persistence_threshold": 10, "reduce_bucket_size": 100}
        return {
            "train_micro_batch_size_per_gpu": 6 // self.micro_batches,
            "gradient_accumulation_steps": self.micro_batches,
            "gradient_clipping": 0.1,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "zero_optimization": zero | (self.zero or {}),
        } | (self.types or {})


CASES = {}
for stage in range(4):
    CASES[f"{stage}-accumulation"] = Case(stage, 3)
    CASES[f"{stage}-inside"] = Case(stage, 3, True)
    CASES[f"{stage}-bf16"] = Case(stage, 2, False, BF16)
    CASES[f"{stage}-fp16"] = Case(stage, 2, True, FP16)
    CASES[f"{stage}-autocast"] = Case(stage, 1, False, AUTOCAST)
    if stage:
        CASES[f"{stage}-wide"] = Case(stage, 2, False, WIDE)
        CASES[f"{stage}-offload"] = Case(stage, 3, False, None, OFFLOAD)
        CASES[f"{stage}-offload-fp16"] = Case(stage, 1, False, FP16, OFFLOAD)
        CASES[f"{stage}-offload-wide"] = Case(stage, 2, True, WIDE, OFFLOAD)
CASES["2-round-robin"] = Case(2, 2, False, None, {"round_robin_gradients": True})
CASES["2-overlap"] = Case(2, 2, True, None, {"overlap_comm": True, "contiguous_gradients": False})
CASES["3-offload-weights"] = Case(3, 2, True, None, OFFLOAD | {"offload_param": {"device": "cpu"}})
