"""A Fabric strategy that trains with ColossalAI's Gemini. It needs both libraries to import.

fabric = Fabric(strategy=GeminiStrategy(precision="bf16", max_norm=1.0))
fabric.launch()
model, optimizer = fabric.setup(model, HybridAdam(model.parameters()))
"""

from typing import Any, NoReturn

from colossalai.booster.plugin import GeminiPlugin
from lightning.fabric.plugins import Precision
from lightning.fabric.strategies import DDPStrategy
from torch import Tensor, nn
from torch.optim import Optimizer


class GeminiStrategy(DDPStrategy):
    """Takes GeminiPlugin's arguments, and trains one model with one optimizer.

    Launching and collectives are DDP's. Gemini does the casting, loss scaling and clipping.
    """

    def __init__(self, **plugin_arguments: Any) -> None:
        super().__init__()
        self._backward_sync_control = None  # Gemini reduces in every backward pass
        self._plugin_arguments = plugin_arguments
        self._gemini_module: Any = None
        self._gemini_optimizer: Any = None

    def setup_environment(self) -> None:
        if type(self.precision) is not Precision:
            raise ValueError("give the precision to GeminiStrategy, not to Fabric")
        super().setup_environment()
        self.plugin = GeminiPlugin(**self._plugin_arguments)

    def module_to_device(self, module: nn.Module) -> None:
        """Gemini moves the model a chunk at a time, so the whole of it need never fit."""

    def setup_module(self, module: nn.Module) -> nn.Module:
        if self._gemini_module is not None:
            raise RuntimeError("GeminiStrategy trains only one model")
        self._gemini_module, *_ = self.plugin.configure(module)
        return self._gemini_module

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        if self._gemini_module is None:
            raise RuntimeError("set up the model before its optimizer")
        if self._gemini_optimizer is not None:
            raise RuntimeError("GeminiStrategy takes only one optimizer")
        _, self._gemini_optimizer, *_ = self.plugin.configure(self._gemini_module, optimizer)
        return self._gemini_optimizer

    def backward(self, tensor: Tensor, module: nn.Module | None) -> None:
        if self._gemini_optimizer is None:
            raise RuntimeError("set up the optimizer before the first backward pass")
        self._gemini_optimizer.backward(tensor)

    def clip_gradients_norm(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("Gemini clips inside its step: give GeminiStrategy a max_norm")

    clip_gradients_value = clip_gradients_norm

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        # Frozen weights come as ColoTensors, which torch.load refuses. Their data is plain.
        return {name: tensor.data for name, tensor in module.state_dict().items()}

    def load_module_state_dict(
        self, module: Any, state_dict: dict[str, Any], strict: bool = True
    ) -> None:
        # GeminiDDP saves a tied weight under each of its names, but expects only the first.
        later_names = module.name2param.keys() - module.param2name.values()
        expected = {name: value for name, value in state_dict.items() if name not in later_names}
        module.load_state_dict(expected, strict=strict)
