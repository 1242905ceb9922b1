"""The forms that DeepSpeed's tools make of its own checkpoint, and how each is read."""

import argparse
from pathlib import Path
from typing import Any

import torch

from harness.engines.checkpoint_files import read_file_or_shards
from harness.engines.optimizer_names import state_by_name
from harness.engines.protocol import Checkpoint
from harness.engines.reader import Tensors

TAG, UNIVERSAL_TAG = "step", "universal"
FULL_FILE = "model.pt"
SHARD_BYTES = 512  # so that even the smallest model fills several files


def make_universal(directory: Path) -> None:
    """What `ds_to_universal.py --inject_missing_state` does, without processes of its own."""
    from deepspeed.checkpoint import ds_to_universal

    arguments = argparse.Namespace(
        input_folder=str(directory / TAG),
        output_folder=str(directory / UNIVERSAL_TAG),
        num_extract_workers=1,
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=True,
    )
    ds_to_universal.main(arguments)


def read(
    directory: Path, form: str, stage: Any, order: list[str] | None, tag: str = TAG
) -> Checkpoint:
    """The optimizer's state too, where it is whole and `order` names its entries."""
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    if form == "full":
        return Checkpoint(read_file_or_shards(directory / FULL_FILE), None)
    if form == "sharded_safetensors":
        return Checkpoint(_as_safetensors(directory), None)
    if stage == 3:
        return Checkpoint(get_fp32_state_dict_from_zero_checkpoint(str(directory), tag), None)
    # The file, which this run wrote, holds DeepSpeed's own objects beside the tensors.
    saved = torch.load(directory / tag / "mp_rank_00_model_states.pt", "cpu", weights_only=False)
    if stage > 0 or order is None:
        return Checkpoint(saved["module"], None)
    # Some releases partition the optimizer's state in bf16 without ZeRO too.
    if saved["optimizer"] is None and any((directory / tag).glob("*optim_states.pt")):
        return Checkpoint(saved["module"], None)
    optimizer = saved["optimizer"].get("optimizer_state_dict", saved["optimizer"])
    return Checkpoint(saved["module"], state_by_name(optimizer, order))


def _as_safetensors(directory: Path) -> Tensors:
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict

    folder = directory / "safetensors"
    convert_zero_checkpoint_to_fp32_state_dict(
        str(directory), str(folder), SHARD_BYTES, safe_serialization=True, tag=TAG
    )
    one_file = folder / "model.safetensors"
    return read_file_or_shards(one_file if one_file.exists() else folder)
