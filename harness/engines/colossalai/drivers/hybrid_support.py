"""Whether Shardformer's copy of a model's code fits the installed transformers.

The sources are read and not imported: importing ColossalAI may touch CUDA.
"""

import contextlib
from typing import NamedTuple
from unittest import mock

from harness.engines.colossalai.declarations.hybrid import PIPELINE, SPLIT_SEQUENCES
from harness.engines.rules import Facts, Written, any_holds, conditions
from harness.engines.versions import library_version, mentions


class _Dropped(NamedTuple):
    """A name that a family's policy counts on, and that later releases of transformers lack."""

    family: str
    name: str
    home: str  # the file that had it
    needed: Written  # by which cases

    def is_missing(self, facts: Facts) -> bool:
        return (
            facts["family"] == self.family
            and mentions("colossalai", f"shardformer/*/{self.family}.py", self.name)
            and not mentions("transformers", self.home, self.name)
        )


_ALWAYS: Written = {}
_GPT2_HEAD = "transformers.models.gpt2.modeling_gpt2.GPT2LMHeadModel"
# The policy always imports it, and uses it only to split sequences.
_BERT_ATTENTION = _Dropped(
    "bert", "BertSdpaSelfAttention", "models/bert/modeling_bert.py", SPLIT_SEQUENCES
)
_DROPPED = (
    _BERT_ATTENTION,
    _Dropped("bert", "get_head_mask", "modeling_utils.py", PIPELINE),
    _Dropped(
        "gpt2",
        "get_head_mask",
        "modeling_utils.py",
        [PIPELINE, SPLIT_SEQUENCES, {"parallel_output": True, "class_name": _GPT2_HEAD}],
    ),
    _Dropped("llama", "StaticCache", "models/llama/modeling_llama.py", _ALWAYS),
    _Dropped("mistral", "_update_causal_mask", "models/mistral/modeling_mistral.py", PIPELINE),
    _Dropped("mixtral", "block_sparse_moe", "models/mixtral/modeling_mixtral.py", _ALWAYS),
    _Dropped("t5", "get_head_mask", "modeling_utils.py", PIPELINE),
)
NAME_LENT = f"an empty class stood for {_BERT_ATTENTION.name}, which it imports and does not use"


def unsupported(facts: Facts, can_lend: bool = True) -> str | None:
    """`can_lend` says that the driver builds the model under `name_lent`."""
    missing = [each for each in _DROPPED if each.is_missing(facts)]
    needed = [each for each in missing if any_holds(conditions(each.needed), facts)]
    if needed:
        return _lack(needed[0])
    if _BERT_ATTENTION in missing and (facts["unmended"] or not can_lend):
        return _lack(_BERT_ATTENTION) + (", or give --mend" if can_lend else "")
    return None


def _lack(dropped: _Dropped) -> str:
    return (
        f"Shardformer's {dropped.family} needs {dropped.name}, which transformers "
        f"{library_version('transformers')} lacks: pip install transformers==4.51.3"
    )


def lends_a_name(facts: Facts) -> bool:
    return _BERT_ATTENTION.is_missing(facts) and not unsupported(facts)


def name_lent(facts: Facts) -> contextlib.AbstractContextManager[object]:
    if not lends_a_name(facts):
        return contextlib.nullcontext()
    name = _BERT_ATTENTION.name
    return mock.patch(
        f"transformers.models.bert.modeling_bert.{name}", type(name, (), {}), create=True
    )
