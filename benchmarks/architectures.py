"""Checks `hf:` models of architectures that no test uses, from their classes' default configs.

    python -m benchmarks.architectures [CLASS ...]

Each is trained under FSDP2 with `--mend`: in fp32 and bf16, which must raise no alarm, and with a
planted fault, which must. It exits 1 if one fails that, or gives no verdict or one-line reason.
"""

import sys
import tempfile
from collections import Counter

import transformers

from benchmarks.planted_faults import ScalesSlightlyWrong
from harness.case import UsageError
from harness.engines.protocol import Engine
from harness.judge.verdict import CannotJudge, Outcome
from harness.run.api import make_case, run_for_a_user
from harness.run.runner import run_case
from harness.workload.probing import traits_of

CLASSES = """
    Qwen3ForCausalLM Olmo2ForCausalLM Cohere2ForCausalLM Starcoder2ForCausalLM GPTNeoForCausalLM
    GPTBigCodeForCausalLM MptForCausalLM XLNetLMHeadModel
    Qwen2MoeForCausalLM OlmoeForCausalLM GraniteMoeForCausalLM DeepseekV3ForCausalLM
    Llama4ForCausalLM JambaForCausalLM Mamba2ForCausalLM RwkvForCausalLM
    ModernBertForMaskedLM DebertaV2ForMaskedLM ElectraForPreTraining LongformerForMaskedLM
    MarianMTModel SwitchTransformersForConditionalGeneration
    ConvNextForImageClassification Dinov2Model SegformerForSemanticSegmentation
    SiglipModel Gemma3ForConditionalGeneration Qwen2VLForConditionalGeneration
    HubertForCTC Speech2TextForConditionalGeneration
"""
# By column: the precision, the faulty engine if any, and what must not come of it.
RUNS: dict[str, tuple[str, type[Engine] | None, str]] = {
    "fp32": ("fp32", None, "diverges"),
    "bf16": ("bf16", None, "diverges"),
    "planted fault": ("fp32", ScalesSlightlyWrong, "agrees"),
}


def outcome_of(model: str, precision: str, engine: type[Engine] | None) -> tuple[str, str]:
    """A word, and what the user is told."""
    try:
        options = {"wrap": "root"} if traits_of(model).routed else {}  # as the refusal advises
        case = make_case(model, "fsdp2", options, precision=precision, mend=True)
        verdict = (run_case(case, engine) if engine else run_for_a_user(case)).verdict
    except (UsageError, CannotJudge) as error:
        return "crashes" if "\n" in str(error) else "reason", str(error)
    except Exception as error:
        return "crashes", str(error)
    if verdict.outcome is Outcome.AGREES:
        return "agrees", ""
    if verdict.outcome is Outcome.DIVERGES:
        return "diverges", "\n".join(verdict.lines())
    return "reason", verdict.doubts[0]


def main(names: list[str]) -> int:
    counts: dict[str, Counter[str]] = {column: Counter() for column in RUNS}
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            getattr(transformers, name).config_class(architectures=[name]).save_pretrained(folder)
            for column, (precision, engine, _) in RUNS.items():
                word, said = outcome_of(f"hf:{folder}", precision, engine)
                counts[column][word] += 1
                is_caught = engine and word == "diverges"
                print(f"{name}, {column}: {word}", "" if is_caught else said, flush=True)
    print(f"\ntransformers {transformers.__version__}, {len(names)} architectures")
    for column, count in counts.items():
        print(f"{column}:", ", ".join(f"{word} {times}" for word, times in count.most_common()))
    wrong = (counts[column][word] for column, run in RUNS.items() for word in (run[2], "crashes"))
    return int(any(wrong))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or CLASSES.split()))
