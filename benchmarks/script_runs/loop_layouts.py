"""How the hand-written loop wraps, steps and saves its model under each engine."""

import argparse
import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.script_runs.loop_models import OPTIMIZERS, WIDTH, Block, groups_of

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Plain:
    def __init__(self, model: Any, args: argparse.Namespace, device: torch.device) -> None:
        self.args, self.device, self.dtype = args, device, DTYPES[args.precision]
        self.data_rank = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        )
        self.decay = 0.0 if args.fault == "no_decay" else 0.1
        self.scaler = torch.amp.GradScaler(device.type, 2.0**19, enabled=args.precision == "fp16")
        self.start(model)

    def start(self, model: Any) -> None:
        args = self.args
        early = self.optimizers_of(model) if args.fault == "early_optimizer" else None
        self.model = self.wrap(model if args.meta else model.to(self.device))
        if args.meta:
            self.model.to_empty(device=self.device)
            # On the CPU, DTensor has each rank draw the same numbers for its shard.
            torch.manual_seed(1000 * args.seed + self.data_rank[0])
            for module in self.model.modules():
                getattr(module, "reset_parameters", lambda: None)()
            model.gain.copy_(torch.linspace(1, 1 if args.fault == "lost_buffer" else 2, WIDTH))
        self.optimizers = early or self.optimizers_of(self.model)
        self.run = torch.compile(self.model, backend="aot_eager") if args.compile else self.model

    def wrap(self, model: Any) -> Any:
        return model

    def optimizers_of(self, model: nn.Module) -> list[Any]:
        groups = groups_of(model, self.decay)
        if self.args.optimizer != "muon":
            return [OPTIMIZERS[self.args.optimizer](groups)]
        matrices = [w for name, w in model.named_parameters() if "blocks" in name and w.ndim == 2]
        groups[0]["params"] = [w for w in groups[0]["params"] if all(w is not m for m in matrices)]
        return [torch.optim.Muon(matrices), torch.optim.AdamW(groups)]

    def set_rate(self, rate: float) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.run(inputs)

    def backward(self, loss: Tensor, is_last: bool) -> None:
        self.scaler.scale(loss / self.args.accumulate).backward()

    def clip(self) -> None:
        nn.utils.clip_grad_norm_(self.model.parameters(), self.args.clip)

    def step(self) -> None:
        if self.args.clip:
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
            self.clip()
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()

    def clear(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def save(self, folder: str, step: int) -> None:
        from torch.distributed import checkpoint
        from torch.distributed.checkpoint.state_dict import get_state_dict

        weights, moments = get_state_dict(self.model, self.optimizers)
        checkpoint.save(
            {"weights": weights, "moments": moments, "step": step}, checkpoint_id=folder
        )

    def load(self, folder: str) -> int:
        from torch.distributed import checkpoint
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

        weights, moments = get_state_dict(self.model, self.optimizers)
        state: dict[str, Any] = {"weights": weights, "moments": moments, "step": 0}
        lost = {"lost_state": "moments", "lost_weights": "weights"}.get(self.args.fault)
        loaded = {key: value for key, value in state.items() if key != lost}
        checkpoint.load(loaded, checkpoint_id=folder)
        state |= loaded
        set_state_dict(
            self.model,
            self.optimizers,
            model_state_dict=state["weights"],
            optim_state_dict=state["moments"],
        )
        return state["step"]


class Ddp(Plain):
    def wrap(self, model: Any) -> Any:
        return nn.parallel.DistributedDataParallel(model)


class ZeroRedundancy(Ddp):
    def optimizers_of(self, model: nn.Module) -> list[Any]:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return [ZeroRedundancyOptimizer(groups_of(model, self.decay), torch.optim.AdamW)]


class Fsdp(Plain):
    def wrap(self, model: Any) -> Any:
        from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
        from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
        from torch.distributed.fsdp.wrap import ModuleWrapPolicy

        self.scaler = ShardedGradScaler(self.device.type, 2.0**19, enabled=self.scaler.is_enabled())
        return FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy([Block]),
            mixed_precision=MixedPrecision(self.dtype),
            device_id=self.device,
            use_orig_params=True,
        )

    def clip(self) -> None:
        if self.args.fault == "shard_clip":
            super().clip()
        else:
            self.model.clip_grad_norm_(self.args.clip)


class Fsdp2(Plain):
    def __init__(self, *args: Any, replicas: int = 1, tensor_ranks: int = 1) -> None:
        self._replicas, self._tensor_ranks = replicas, tensor_ranks
        super().__init__(*args)

    def wrap(self, model: Any) -> Any:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
        from torch.distributed.tensor import parallel

        rank, ranks = self.data_rank
        self.data_rank = rank // self._tensor_ranks, ranks // self._tensor_ranks
        shape = self._replicas, self.data_rank[1] // self._replicas, self._tensor_ranks
        mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=("copy", "shard", "tensor"))
        for block in model.blocks if self._tensor_ranks > 1 else ():
            plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
            parallel.parallelize_module(block, mesh["tensor"], plan)
        own = mesh["copy", "shard"] if self._replicas > 1 else mesh["shard"]
        for module in (*model.blocks, model) if own.size() > 1 else ():
            fully_shard(module, mesh=own, mp_policy=MixedPrecisionPolicy(self.dtype))
        return model


class DeepSpeed(Plain):
    def __init__(self, *args: Any, **zero: Any) -> None:
        self._zero = zero
        super().__init__(*args)

    def start(self, model: Any) -> None:
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a slow, optional build
        args = self.args
        config = {
            "train_batch_size": args.batch,
            "gradient_accumulation_steps": args.accumulate,
            "gradient_clipping": args.clip,
            "zero_optimization": self._zero
            | {"reduce_bucket_size": 500, "allgather_bucket_size": 500},
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "bf16": {"enabled": args.precision == "bf16"},
            "fp16": {"enabled": args.precision == "fp16", "initial_scale_power": 19},
        }
        (optimizer,) = self.optimizers_of(model)
        self.model, own, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        self.optimizers = [own]

    def forward(self, inputs: Tensor) -> Tensor:
        return self.model(inputs.to(self.dtype) if inputs.is_floating_point() else inputs)

    def backward(self, loss: Tensor, is_last: bool) -> None:
        self.model.backward(loss)
        self.model.step()

    def step(self) -> None:
        pass

    def clear(self) -> None:
        pass

    def save(self, folder: str, step: int) -> None:
        self.model.save_checkpoint(folder, client_state={"step": step})

    def load(self, folder: str) -> int:
        keeps_state = self.args.fault != "lost_state"
        return self.model.load_checkpoint(folder, load_optimizer_states=keeps_state)[1]["step"]


class ColossalAI(Plain):
    def __init__(self, *args: Any, stage: int | None = None) -> None:
        self._stage = stage
        super().__init__(*args)

    def start(self, model: Any) -> None:
        from colossalai.booster import Booster, plugin
        from colossalai.nn.optimizer import HybridAdam

        own = {"precision": self.args.precision, "max_norm": self.args.clip, "initial_scale": 2**10}
        if self._stage:
            self._booster = Booster(plugin=plugin.LowLevelZeroPlugin(self._stage, **own))
            (optimizer,) = self.optimizers_of(model)
        else:
            self._booster = Booster(
                plugin=plugin.GeminiPlugin(min_chunk_size_m=0, search_range_m=1, **own)
            )
            optimizer = HybridAdam(groups_of(model, self.decay))
        self.model, optimizer, *_ = self._booster.boost(model, optimizer)
        self.optimizers = [optimizer]

    def forward(self, inputs: Tensor) -> Tensor:
        return self.model(inputs)

    def backward(self, loss: Tensor, is_last: bool) -> None:
        self._booster.backward(loss / self.args.accumulate, self.optimizers[0])

    def step(self) -> None:
        self.optimizers[0].step()


LAYOUTS: dict[str, Any] = {
    "plain": Plain,
    "ddp": Ddp,
    "zero-redundancy": ZeroRedundancy,
    "fsdp": Fsdp,
    "fsdp2": Fsdp2,
    "hsdp": functools.partial(Fsdp2, replicas=2),
    "tp": functools.partial(Fsdp2, tensor_ranks=2),
    **{f"deepspeed{n}": functools.partial(DeepSpeed, stage=n) for n in range(4)},
    "offload2": functools.partial(DeepSpeed, stage=2, offload_optimizer={"device": "cpu"}),
    "offload3": functools.partial(
        DeepSpeed, stage=3, offload_optimizer={"device": "cpu"}, offload_param={"device": "cpu"}
    ),
    **{f"colossalai{n}": functools.partial(ColossalAI, stage=n) for n in (1, 2)},
    "gemini": ColossalAI,
}


def imports_of(layout: str) -> list[str]:
    """What is slow, and can be imported before the ranks are forked."""
    is_torchs = layout in ("plain", "ddp", "zero-redundancy", "fsdp", "fsdp2", "hsdp", "tp")
    return [] if is_torchs or torch.cuda.is_available() else ["deepspeed"]
