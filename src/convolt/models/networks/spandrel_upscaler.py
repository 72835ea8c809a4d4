"""Makes an upscaler of any checkpoint that spandrel knows, by importing spandrel's PyTorch module."""

from __future__ import annotations

from typing import Any

from convolt.errors import FileError, UnsupportedError
from convolt.formats.quantized import Quantized
from convolt.models.model import Model, ModelTarget
from convolt.models.networks.imported_upscaler import with_known_rules
from convolt.models.tasks.upscaler import Network, for_colour
from convolt.models.weights import Weights


def build(weights: Weights, target: ModelTarget) -> Model | None:
    """Returns None if spandrel does not know the weights either."""
    found = _descriptor(weights)
    if found is None:
        return None
    import torch

    from convolt.frontends.pytorch.exporting import ImportedModule

    class Described(torch.nn.Module):  # type: ignore[misc]
        """Calls the network as spandrel does, which pads a picture to a size that it takes."""

        def __init__(self) -> None:
            super().__init__()
            self.model, self._descriptor = found.model, found

        def forward(self, x: Any) -> Any:
            return self._descriptor(x)

    name, channels = found.architecture.name, (found.input_channels, found.output_channels)
    if found.purpose == "Inpainting" or channels not in ((1, 1), (3, 3)):
        raise UnsupportedError(
            f"{weights.checkpoint.path} holds {name} for other inputs than grey or RGB alone"
        )
    network: Network = ImportedModule(Described(), [torch.zeros(1)], name)
    if not found.supports_half:
        target = target._replace(precision=target.precision or "f32")
    network = for_colour(network) if channels == (1, 1) else network
    return with_known_rules(name, network, found.scale, found.size_requirements.multiple_of, target)


def _descriptor(weights: Weights) -> Any:
    """Hands spandrel tensors that we read, so that no pickle gets to run code."""
    import torch

    try:
        import spandrel
    except (ImportError, RuntimeError) as error:  # as when torchvision was built for another PyTorch
        raise FileError(
            f"{weights.checkpoint.path} needs spandrel, which does not import: {error}"
        ) from error

    stored = weights.checkpoint.tensors
    for inner in weights.unwrapped():
        arrays = {name.removeprefix(inner.prefix): stored[name].read() for name in inner.names()}
        state = {
            name: torch.tensor(x.dequantize() if isinstance(x, Quantized) else x)
            for name, x in arrays.items()
        }
        try:
            return spandrel.ModelLoader().load_from_state_dict(state)
        except spandrel.UnsupportedModelError:
            continue
        except Exception as error:  # its loaders raise anything for a tensor that is missing or misshapen
            cause = " ".join(str(error).split())[:300]
            raise FileError(f"spandrel cannot load {weights.checkpoint.path}: {cause}") from error
    return None
