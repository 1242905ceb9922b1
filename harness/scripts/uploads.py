"""The variables that keep a run away from experiment trackers, and a baseline from the model hub.

These are the libraries' own switches, so an argument in the script, such as
`wandb.init(mode="online")`, still overrules them. Aim has none, but is local unless the script
names a server. Writes to the hub and to object stores are stopped inside the watched Python, by
`watching.hub` and `watching.remote_stores`.
"""

import re
from pathlib import Path

from harness.startup.imports import ENFORCED

# Each names a remote place, or a run or an experiment that the local store does not have.
_UNSET = (
    "MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "COMET_EXPERIMENT_KEY", "COMET_START_MODE",
    "TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL", "TRACKIO_BUCKET_ID", "TRACKIO_DATASET_ID",
    "TRACKIO_REGISTRY_BUCKET_ID", "TRACKIO_WEBHOOK_URL",
)  # fmt: skip
_HUB_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
# Only an exception counts: a library that falls back on its cache warns in much the same words.
_OFFLINE_ERROR = re.compile(
    r"OfflineModeIsEnabled[:)]|LocalEntryNotFoundError:"
    r"|Error: .*(?:[Oo]ffline mode is enabled|outgoing traffic has been disabled"
    r"|We couldn't connect to|Can't load tokenizer for|does not appear to have a file named)"
)


def variables(is_baseline: bool, scratch: Path, *, may_download: bool = False) -> dict[str, str]:
    """What to add to the environment of a run. Trackers that must write do so under `scratch`.

    A baseline finds what the command has downloaded in the cache. If that is not enough (see
    `needed_the_hub`), it can be run again with `may_download`.
    """
    switches = _tracker_switches(scratch.absolute())
    if is_baseline and not may_download:
        switches |= _HUB_OFFLINE
    enforced = switches | dict.fromkeys(_UNSET, "")
    return switches | {ENFORCED + name: value for name, value in enforced.items()}


def needed_the_hub(output: str) -> bool:
    """Whether the output of a failed baseline shows that it failed for being offline."""
    return _OFFLINE_ERROR.search(output) is not None


def _tracker_switches(scratch: Path) -> dict[str, str]:
    # MLflow cannot be turned off. It makes its default experiment only in a folder that is new.
    mlflow_store = (scratch / "mlflow").as_uri()
    return {
        "WANDB_MODE": "disabled",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_TRACKING_URI": mlflow_store,
        "MLFLOW_REGISTRY_URI": mlflow_store,
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "COMET_AUTO_LOG_DISABLE": "1",
        "COMET_START_ONLINE": "0",
        "COMET_OFFLINE_DIRECTORY": str(scratch / "comet"),
        "COMET_ERROR_TRACKING_ENABLE": "0",
        "NEPTUNE_MODE": "offline",  # the one quiet mode that neptune and neptune-scale share
        "NEPTUNE_DATA_DIRECTORY": str(scratch / "neptune"),
        "NEPTUNE_LOG_DIRECTORY": str(scratch / "neptune"),
        "CLEARML_OFFLINE_MODE": "1",
        "SWANLAB_MODE": "disabled",
        "TRACKIO_DIR": str(scratch / "trackio"),
        "DVC_STUDIO_OFFLINE": "true",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
