"""The cases that are skipped, and why."""

from harness.case import Case, Options
from harness.engines.megatron.declarations.engine import FAMILIES, NEED_TRANSFORMER_ENGINE
from harness.workload.probing import traits_of


def unsupported(case: Case, options: Options) -> str | None:
    for name, values in NEED_TRANSFORMER_ENGINE.items():
        if options[name] in values:
            return f"{name} needs Transformer Engine, and the network is built without it"
    if FAMILIES.get(traits_of(*case.model_key).class_name) == "mixtral":
        from transformers.models.mixtral import modeling_mixtral

        if not hasattr(modeling_mixtral, "MixtralBlockSparseTop2MLP"):
            return (
                "Megatron's experts are mapped to one module each, and this transformers stacks "
                "them in one tensor: pip install 'transformers<5'"
            )
    return None
