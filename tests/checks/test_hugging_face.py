"""hf: models, from folders that the tests write. Nothing is downloaded."""

import pytest
import torch

from benchmarks import planted_faults as faults
from harness import check
from harness.case import UsageError
from harness.checks.api import make_case
from harness.checks.runner import run_case
from harness.judge.verdict import CannotJudge, Outcome
from harness.workload.finding import find_model
from harness.workload.probing import traits_of

transformers = pytest.importorskip("transformers")


def stored(folder, class_name, **settings):
    """The class's default config, which is that of a real model of its kind."""
    config = getattr(transformers, class_name).config_class(architectures=[class_name], **settings)
    config.save_pretrained(folder)
    return f"hf:{folder}"


@pytest.mark.parametrize(
    "class_name",
    [
        *("GPT2LMHeadModel", "LlamaForCausalLM", "MixtralForCausalLM", "Qwen2ForCausalLM"),
        *("GPTNeoXForCausalLM", "OPTForCausalLM", "BloomForCausalLM", "FalconForCausalLM"),
        *("Gemma2ForCausalLM", "Phi3ForCausalLM", "GPTJForCausalLM", "MambaForCausalLM"),
        *("BertForMaskedLM", "RobertaModel", "DistilBertForQuestionAnswering"),
        *("T5ForConditionalGeneration", "BartForSequenceClassification"),
        *("ViTForImageClassification", "ResNetForImageClassification", "CLIPModel"),
        *("SwinForImageClassification", "WhisperForConditionalGeneration", "Wav2Vec2ForCTC"),
    ],
)
def test_a_config_shrinks_to_a_tiny_model_that_trains_repeatably(class_name, tmp_path):
    traits = traits_of(stored(tmp_path, class_name))
    assert traits.class_name.endswith(class_name)
    assert traits.elements < 500_000
    assert traits.repeatable


def test_it_is_checked_with_dropout_off_and_a_fault_shows(tmp_path):
    model = stored(tmp_path, "T5ForConditionalGeneration")
    assert "dropout was turned off" in str(check(model, "fsdp2"))
    result = run_case(make_case(model, "fsdp2", {}), faults.ScalesSlightlyWrong)
    assert result.verdict.outcome is Outcome.DIVERGES


def test_full_size_has_the_stored_weights(tmp_path):
    saved = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_embd=48, n_layer=1, vocab_size=300)
    )
    saved.save_pretrained(tmp_path)
    built = find_model(f"hf:{tmp_path}", full_size=True).build(seed=1)
    assert torch.equal(built.lm_head.weight, saved.lm_head.weight)
    assert "--full-size" in check(f"hf:{tmp_path}", "fsdp2", full_size=True).command


def test_a_full_size_too_large_is_refused_before_its_weights_are_read(tmp_path):
    model = stored(tmp_path, "LlamaForCausalLM", num_hidden_layers=640)
    with pytest.raises(CannotJudge, match=r"too large for this machine.*GiB"):
        check(model, "ddp", full_size=True)


def test_what_a_folder_lacks_is_named(tmp_path):
    with pytest.raises(UsageError, match="cannot be read"):
        check(f"hf:{tmp_path}", "ddp")
    with pytest.raises(UsageError, match="weights"):
        check(stored(tmp_path, "GPT2Model", n_layer=1, vocab_size=9), "ddp", full_size=True)
