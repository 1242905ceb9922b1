"""What can be wrong with a script's gradient under model parallelism, in the layout's terms.

An axis is "data" or a field of `Groups`. `whose` is one of the first three causes here.
"""

from harness.causes import Cause, cause

_RANKS = {
    "data": "the data-parallel ranks",
    "context": "the context-parallel ranks",
    "tensor": "the tensor-parallel ranks",
    "expert": "the expert-parallel ranks",
    "pipeline": "the pipeline stages that share them",
}
_WHOSE = {
    "all": "the gradients",
    "these": "these gradients",
    "norms": "the layer norms' gradients",
    "biases": "the biases' gradients",
    "norms and biases": "the layer norms' and the biases' gradients",
    "embeddings": "the embeddings' gradients",
    "tied": "the tied weights' gradients",
    "routers": "the routers' gradients",
    "experts": "the experts' gradients",
    "all but experts": "the gradients of all but the experts",
    "sharded": "the sharded weights' gradients",
    "replicated": "the replicated weights' gradients",
}


def _over(axes: tuple[str, ...]) -> str:
    return " and ".join(_RANKS[axis] for axis in axes)


@cause
def of_a_kind(kind: str) -> str:
    return _WHOSE[kind]


@cause
def of_a_module(name: str) -> str:
    return f"the gradients of {name}"


@cause
def of_stages(stages: tuple[int, ...]) -> str:
    noun = "stage" if len(stages) == 1 else "stages"
    return f"the gradients of pipeline {noun} {', '.join(map(str, stages))}"


@cause
def not_reduced_over(whose: Cause, axes: tuple[str, ...], is_a_sum: bool) -> str:
    """The replicas' sum or mean is the baseline's gradient."""
    words = f"{whose} are not {'summed' if is_a_sum else 'averaged'} over {_over(axes)}"
    return f"{words}, or not after the last micro-batch" if axes == ("data",) else words


@cause
def backward_not_reduced(axes: tuple[str, ...]) -> str:
    return f"the gradient that flows back from there is not summed over {_over(axes)}"


@cause
def forward_not_reduced(axes: tuple[str, ...]) -> str:
    return f"{_over(axes)} go on from there with different activations: is a reduction missing?"


@cause
def differ_over(whose: Cause, axes: tuple[str, ...]) -> str:
    return f"{whose} differ between {_over(axes)}: is a reduction missing?"


@cause
def some_are_a_multiple(whose: Cause, multiple: Cause, common_factor: float = 1.0) -> str:
    if common_factor != 1:
        return f"besides a factor of {common_factor:.3g} that all share, {whose} are {multiple}"
    return f"{whose} are {multiple}"


@cause
def clipping_skips(whose: Cause, factor: float, ranks: tuple[int, ...]) -> str:
    """`ranks` is empty if it is so on all."""
    where = f" on rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}" if ranks else ""
    return f"clipping skips {whose}{where}: they are {factor:.2f} times the baseline's"


@cause
def clip_alone_over(axes: tuple[str, ...], ratio: float) -> str:
    ranks = _over(axes).removesuffix(" that share them")
    return (
        f"{ranks} clip by factors that are up to {ratio:.3g} times apart: "
        "the gradient's norm is not summed over them"
    )
