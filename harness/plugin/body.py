"""A test's body as it travels to the ranks, and runs there."""

import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from harness.ranks import RankMisbehaved

if TYPE_CHECKING:
    from harness.ranks import DistEnv

__tracebackhide__ = True


@dataclass
class Body:
    #: The test function, or the instance whose method ``method_name`` is the test.
    target: Any
    method_name: str | None
    arguments: dict[str, Any]
    wants_dist_env: bool
    may_destroy_group: bool = False

    def __call__(self, dist_env: "DistEnv") -> None:
        import torch.distributed as dist

        world = dist.group.WORLD
        test = getattr(self.target, self.method_name) if self.method_name else self.target
        own = {"dist_env": dist_env} if self.wants_dist_env else {}
        result = test(**self.arguments, **own)
        if inspect.isawaitable(result) or inspect.isasyncgen(result) or inspect.isgenerator(result):
            raise TypeError("the body never ran: a dist test cannot be async or a generator")
        if dist.group.WORLD is not world and not self.may_destroy_group:
            raise RankMisbehaved(
                "destroyed the process group that tests share. To do that, mark it fresh=True."
            )

    def parts(self) -> dict[str, Any]:
        """Everything that is copied, each under the name that the test's author knows it by."""
        parts = {f"fixture or parameter {name!r}": value for name, value in self.arguments.items()}
        if self.method_name:
            attributes = getattr(self.target, "__dict__", {})
            parts |= {f"attribute self.{name}": value for name, value in attributes.items()}
        return {**parts, "the test": self.target}
