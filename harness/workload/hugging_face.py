"""`hf:NAME_OR_PATH`: a transformers model, with made-up data and a loss on each of its heads."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from components_to_test.batches import BATCH_SIZE, SEQUENCE_LENGTH, train_and_test_loaders
from components_to_test.registry import Components
from components_to_test.weights import perturb_weights
from harness.case import UsageError
from harness.workload.config_overrides import overridden
from harness.workload.determinism import strictly
from harness.workload.tiny_config import shrunk

LABELS_A_SAMPLE = 64
AUDIO_SAMPLES = 3000
IMAGE_SIDE = 64  # where the config names none
_SWITCHED_OFF = {
    # Noise other than dropout.
    **{"apply_spec_augment": False, "router_jitter_noise": 0.0, "input_jitter_noise": 0.0},
    "use_mamba_kernels": False,  # they come in a package of their own, and only for GPUs
}
_INPUTS = ("input_ids", "pixel_values", "input_features", "input_values")


@dataclass(frozen=True)
class HuggingFaceModel:
    """Called, it is a function like a registered one."""

    source: str
    full_size: bool
    settings: tuple[str, ...] = ()  # KEY=VALUE, for its config

    @classmethod
    def find(cls, name: str, full_size: bool) -> "HuggingFaceModel":
        path = Path(name).expanduser()
        if name and path.exists():
            name = str(path.resolve().parent if path.name == "config.json" else path.resolve())
        elif not name or name.startswith(("/", ".", "~")):
            raise UsageError(f"hf: takes a model's name or its folder, and there is no {name!r}")
        return cls(name, full_size)

    def __call__(self) -> Components:
        config, model_class = self._config(), self._model_class()
        if model_class.main_input_name not in _INPUTS:
            raise UsageError(
                f"no data can be made up for {model_class.main_input_name}, the input of "
                f"{model_class.__name__}: give the model and its data as file.py:function"
            )
        train, test = train_and_test_loaders(functools.partial(_draw_batch, config, model_class))
        return self._build, train, test, torch.optim.AdamW, _loss_of_every_head

    def count_elements(self) -> int:
        """Without memory, and without the weights' download."""
        with torch.device("meta"), _quietly():
            model = self._model_class()._from_config(self._config())
        return sum(parameter.numel() for parameter in model.parameters())

    def _build(self, checkpoint: bool = False) -> nn.Module:
        model_class, config = self._model_class(), self._config()
        with _quietly():
            if self.full_size:
                model = self._pretrained(model_class, config)
            else:
                model = _with_random_weights(model_class, config)
        if checkpoint:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return model

    def _pretrained(self, model_class: Any, config: Any) -> Any:
        try:
            model = model_class.from_pretrained(self.source, config=config).float()
        except OSError as error:
            raise UsageError(f"the weights of hf:{self.source} cannot be read: {error}") from error
        for parameter in model.parameters():  # they map the file, and FSDP resizes storages
            parameter.data = parameter.data.clone()
        return model

    def _config(self) -> Any:
        """A new one each time, since a model keeps and changes it."""
        stored = _stored_config(self.source)
        values = stored.to_dict() if self.full_size else shrunk(stored.to_dict())
        values |= {name: off for name, off in _SWITCHED_OFF.items() if name in values}
        values.pop("quantization_config", None)
        with _quietly():
            config = type(stored).from_dict(values | {"use_cache": False, "return_dict": True})
            return overridden(config, self.settings)

    def _model_class(self) -> Any:
        import transformers

        config = self._config()
        for name in config.architectures or ():
            if hasattr(transformers, name):
                return getattr(transformers, name)
        for models in (transformers.MODEL_FOR_PRETRAINING_MAPPING, transformers.MODEL_MAPPING):
            if type(config) in models:
                return models[type(config)]
        raise UsageError(f"the config of hf:{self.source} names no class of transformers")


def _with_random_weights(model_class: Any, config: Any) -> Any:
    """Some classes leave a weight unwritten, as they count on loading one."""
    with strictly():  # in which new memory holds NaN
        model = model_class._from_config(config).float()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.nan_to_num_()
    perturb_weights(model)
    return model


@functools.cache
def _stored_config(source: str) -> Any:
    try:
        from transformers import AutoConfig
    except ModuleNotFoundError:
        raise UsageError("an hf: model needs transformers: pip install transformers") from None
    try:
        with _quietly():
            # Code from a model's repository is never run: that takes a file.py of the user's own.
            return AutoConfig.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"hf:{source} cannot be read: {error}") from error


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Each rank builds the model several times, and its advice would bury the verdict."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _draw_batch(config: Any, model_class: Any, _: int, draw: torch.Generator) -> Any:
    def tokens(vocabulary: int) -> Tensor:
        return torch.randint(vocabulary, (BATCH_SIZE, SEQUENCE_LENGTH), generator=draw)

    def signal(*shape: int) -> Tensor:
        return torch.randint(-64, 65, (BATCH_SIZE, *shape), generator=draw) / 32

    text, vision = config.get_text_config(), getattr(config, "vision_config", config)
    names = {model_class.main_input_name}
    if vision is not config and not model_class.can_generate():  # it compares texts and images
        names = {"input_ids", "pixel_values"}
    data = {}
    if "input_ids" in names:
        data["input_ids"] = tokens(text.vocab_size)
        if isinstance(end := getattr(text, "eos_token_id", None), int) and end < text.vocab_size:
            # Some heads read the end of each text, and want as many ends in each.
            data["input_ids"].masked_fill_(data["input_ids"] == end, (end + 1) % text.vocab_size)
            data["input_ids"][:, -1] = end
        if "attention_mask" in inspect.signature(model_class.forward).parameters:
            data["attention_mask"] = torch.ones_like(data["input_ids"])
    if "pixel_values" in names:
        side = getattr(vision, "image_size", IMAGE_SIDE)
        shape = (side, side) if isinstance(side, int) else side
        data["pixel_values"] = signal(getattr(vision, "num_channels", 3), *shape)
    if "input_features" in names:
        data["input_features"] = signal(*_spectrogram_shape(config))
    if "input_values" in names:
        data["input_values"] = signal(AUDIO_SAMPLES)
    if "decoder_input_ids" in inspect.signature(model_class.forward).parameters:
        data["decoder_input_ids"] = tokens(getattr(config, "decoder", text).vocab_size)
    return data, torch.randint(2**30, (BATCH_SIZE, LABELS_A_SAMPLE), generator=draw)


def _spectrogram_shape(config: Any) -> tuple[int, int]:
    frames = 2 * config.max_source_positions
    if hasattr(config, "input_feat_per_channel"):
        return frames, config.input_feat_per_channel * config.input_channels
    return config.num_mel_bins, frames


def _loss_of_every_head(output: Mapping[str, Any], label: Tensor) -> Tensor:
    """Not the model's own loss, which needs labels of its task and casts the logits to fp32."""
    tensors = {
        name: value
        for name, value in output.items()
        if isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 1
    }
    heads = [value for name, value in tensors.items() if "logits" in name or "pred_" in name]
    losses = [_loss_of_head(head, label.flatten()) for head in heads or tensors.values()]
    return torch.stack(losses).mean()


def _loss_of_head(head: Tensor, label: Tensor) -> Tensor:
    scores = head.flatten(0, -2)
    targets = label[torch.arange(len(scores), device=label.device) % len(label)]
    if scores.shape[1] == 1:
        return nn.functional.mse_loss(scores[:, 0], (targets % 2).to(scores.dtype))
    return nn.functional.cross_entropy(scores, targets % scores.shape[1])
