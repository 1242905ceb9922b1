"""hf: models, from folders that the tests write. Nothing is downloaded."""

import pytest
import torch

from benchmarks import planted_faults as faults
from harness import check
from harness.case import UsageError
from harness.judge.verdict import CannotJudge, Outcome
from harness.run.api import make_case
from harness.run.runner import run_case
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


def config_of(model, *settings):
    return find_model(model, config=settings).build(seed=0).config


def test_an_override_wins_over_shrinking_under_any_of_its_names(tmp_path):
    model = stored(tmp_path, "GPT2ForSequenceClassification")
    config = config_of(
        model, "hidden_size=48", "n_layer=3", "num_labels=7", "scale_attn_weights=False"
    )
    assert (config.n_embd, config.n_layer, config.num_labels) == (48, 3, 7)
    assert config.scale_attn_weights is False
    assert config_of(model).n_embd == 32


def test_a_dotted_key_reaches_one_part_of_a_model():
    settings = "vision_config.hidden_act=gelu", "vision_config.attn_implementation=eager"
    modules = find_model("llava", config=settings).build(seed=0).modules()
    parts = [each.config for each in modules if type(each).__name__.endswith("Attention")][1:]
    assert [part.hidden_act for part in parts] == ["gelu", "silu"]
    assert [part._attn_implementation for part in parts] == ["eager", "sdpa"]


def test_the_attention_is_a_trait_that_only_its_own_key_changes(tmp_path):
    assert traits_of("simple_net").attention == ""
    assert traits_of("mistral").attention == "sdpa"
    assert traits_of("gpt2", config=("n_layer=1",)).attention == "eager"
    assert traits_of("gpt2", config=("attn_implementation=sdpa",)).attention == "sdpa"
    model = stored(tmp_path, "GPT2LMHeadModel")
    assert config_of(model)._attn_implementation == "sdpa"
    assert config_of(model, "attn_implementation=eager")._attn_implementation == "eager"


def test_a_registered_transformer_is_checked_with_another_config():
    result = check("gpt2", "ddp", model_config={"vocab_size": 11, "resid_pdrop": 0.5})
    assert "--model-config vocab_size=11" in result.command
    assert "dropout was turned off" in str(result)


@pytest.mark.parametrize(
    ("model", "setting", "said"),
    [
        ("gpt2", "n_layers=1", "no key 'n_layers'; did you mean n_layer"),
        ("llava", "hidden_act=gelu", "did you mean .*text_config.hidden_act"),
        ("gpt2", "n_layer.x=1", "n_layer is 2, and has no keys"),
        ("gpt2", "n_layer", "takes KEY=VALUE"),
        ("gpt2", "scale_attn_weights=no", "takes a value like true"),
        ("simple_net", "n_layer=1", "not for simple_net"),
    ],
)
def test_a_wrong_override_is_a_usage_error_of_one_line(model, setting, said):
    with pytest.raises(UsageError, match=said) as raised:
        check(model, "ddp", model_config=[setting])
    assert "\n" not in str(raised.value)
