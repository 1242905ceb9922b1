"""All checkers. A new one is a file in this folder, and a line here."""

from harness.checkers.asked_engines import AskedEngines
from harness.checkers.base import Checker
from harness.checkers.coverage import Coverage
from harness.checkers.distinct_samples import DistinctSamples
from harness.checkers.gradient import Gradients
from harness.checkers.hyperparameters import Hyperparameters
from harness.checkers.initial_weights import InitialWeights
from harness.checkers.optimizer_state import OptimizerState
from harness.checkers.replicas import Replicas
from harness.checkers.sample_order import SampleOrder
from harness.checkers.unheld_parameters import UnheldParameters
from harness.checkers.update import Updates
from harness.checkers.weights import Weights
from harness.checkers.whole_update import WholeUpdates
from harness.checkers.working_weights import WorkingWeights

CHECKERS: list[type[Checker]] = [
    AskedEngines,
    Replicas,
    WorkingWeights,
    DistinctSamples,
    Gradients,
    InitialWeights,
    SampleOrder,
    Hyperparameters,
    Weights,
    OptimizerState,
    UnheldParameters,
    Updates,
    WholeUpdates,
    Coverage,
]
