"""How Megatron's ranks are divided."""

from typing import NamedTuple

from harness.case import Options


class Grid(NamedTuple):
    tp: int
    pp: int
    ep: int
    expert_tp: int
    chunks: int  # of the model, on each stage
    optimizer_instances: int

    @classmethod
    def of(cls, options: Options, reshards: bool = False) -> "Grid":
        """`reshards` is for the run that loads what another number of ranks saved."""

        def size(name: str) -> int:
            resumed = options[f"resume_{name}"]
            return int(resumed if reshards and resumed != "same" else options[name])

        tp, pp = size("tp"), size("pp")
        return cls(
            tp=tp,
            pp=pp,
            ep=size("ep"),
            expert_tp=tp if options["split_experts"] else 1,
            chunks=2 if options["interleaved"] and pp > 1 else 1,
            optimizer_instances=int(options["optimizer_instances"]),
        )

    def fills(self, world_size: int) -> bool:
        """The experts divide the same ranks anew."""
        replicas = self.tp * self.pp, self.expert_tp * self.ep * self.pp
        return all(world_size % (ranks * self.optimizer_instances) == 0 for ranks in replicas)
