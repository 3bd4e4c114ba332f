"""Loads the model that `capture` or `verify` was given, with inputs at each of the user's sizes."""

import copy
import inspect
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

from kernelgym.config import GraderConfig
from kernelgym.devices.base import DTYPES
from kernelgym.devices.meta import META
from kernelgym.errors import UserError, suggest
from kernelgym.runner.dispatch import tree_map_only
from kernelgym.runner.weights import weights_of
from rewards import plugins

log = logging.getLogger(__name__)
Sizes = dict[str, int]
_HEADS = ("CausalLM", "MaskedLM", "ImageClassification", "Seq2SeqLM")
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")


@dataclass(frozen=True)
class Example:
    """A model, and the arguments of one call of it."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        return self.model(*self.args, **self.kwargs)

    def with_inputs(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Example":
        return Example(self.model, *tree_map_only(torch.Tensor, change, (self.args, self.kwargs)))

    def on_meta(self) -> "Example":
        """A copy with no values. The weights are not copied on the way."""
        twins = {id(tensor): _on_meta(tensor) for tensor in (*self.model.parameters(), *self.model.buffers())}
        return Example(copy.deepcopy(self.model, twins), self.args, self.kwargs).with_inputs(_on_meta)


class ModelSource:
    """A model's name on the command line, which gives an example for each of `sizes`, the smallest first."""

    def __init__(self, name: str, config: GraderConfig, place: torch.device, seed: int, meta: bool = False) -> None:
        self.name, self.place, self._config, self._seed = name, META if meta else place, config, seed
        self._make: Callable[[Sizes], Example]
        if re.fullmatch(r"[\w.]+:[\w.]+", name) and not Path(name).exists():
            axes = self._own_function()
        else:
            axes = self._transformers_model()
        axes = {axis: sorted(sizes) for axis, sizes in {**axes, **config.shapes}.items()}
        self.sizes: list[Sizes] = [dict(zip(axes, sizes, strict=True)) for sizes in product(*axes.values())]

    def example(self, sizes: Sizes) -> Example:
        torch.manual_seed(self._seed)
        example = self._make(sizes)
        example.model.to(self.place).train(self._config.training_mode)
        return example.with_inputs(lambda x: x.detach().to(self.place).requires_grad_(x.requires_grad))

    def _own_function(self) -> Mapping[str, Sequence[int]]:
        function, dtype = plugins.load(self.name, "the model"), DTYPES[self._config.dtype]
        try:
            inspect.signature(function).bind(**self._config.shapes)
        except TypeError as error:
            raise UserError(f"{self.name} is called with each of grader.shapes as an argument: {error}.") from None

        def make(sizes: Sizes) -> Example:
            try:
                with META if self.place == META else nullcontext():
                    made = function(**sizes)
            except Exception as error:  # noqa: BLE001 - the user's code
                raise UserError(f"{self.name} raised {error!r}{plugins.place_of(error, self.name)}.") from None
            if not (isinstance(made, tuple | list) and len(made) == 2 and isinstance(made[0], nn.Module)):
                raise UserError(f"{self.name} must return a model and its inputs, but gave a {type(made).__name__}.")
            model, inputs = made
            positional = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
            example = (
                Example(model, (), dict(inputs)) if isinstance(inputs, Mapping) else Example(model, positional, {})
            )
            if dtype is None:
                return example
            model.to(dtype)
            return example.with_inputs(lambda x: x.to(dtype) if x.is_floating_point() else x)

        self._make = make
        return {}

    def _transformers_model(self) -> Mapping[str, Sequence[int]]:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        name = str(Path(self.name).expanduser()) if self.name.startswith("~") else self.name
        try:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            model = self._load(name, config, _class_for(config))
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise UserError(
                f"Cannot load {self.name} as a transformers folder or Hub name, and it is no module:function. {cause}"
            ) from None
        axes, inputs = _inputs_for(model)
        if unknown := next((axis for axis in self._config.shapes if axis not in axes), None):
            raise UserError(f"{self.name} has no size '{unknown}'. {suggest(unknown, axes)}")
        self._make = lambda sizes: Example(model, (), inputs(**sizes))
        return axes

    def _load(self, name: str, config: Any, kind: Any) -> Any:
        dtype = DTYPES[self._config.dtype] or config.dtype or torch.float32
        with META:
            model = kind._from_config(config, dtype=dtype)
        needed = sum(weight.tensor.nbytes for weight in weights_of(model)) * (3 if self._config.backward else 1.5)
        free = torch.cuda.mem_get_info()[0] if self.place.type == "cuda" else psutil.virtual_memory().available
        if self.place != META and needed > free:
            log.warning("%s needs about %.0f GB, and %.0f GB are free.", name, needed / 1e9, free / 1e9)
            self.place = META
        if self.place == META:
            return model
        torch.manual_seed(self._seed)
        if Path(name).is_dir() and not any(any(Path(name).glob(pattern)) for pattern in _WEIGHT_FILES):
            log.warning("%s has a config and no weights, so they are random.", name)
            return kind._from_config(config, dtype=dtype)
        return kind.from_pretrained(name, config=config, dtype=dtype)


def _class_for(config: Any) -> Any:
    """The class that the config names, or else its family's usual one."""
    import transformers

    if named := next((name for name in config.architectures or () if hasattr(transformers, name)), None):
        return getattr(transformers, named)
    heads = _HEADS[1:] if not getattr(config, "is_decoder", True) else _HEADS
    for auto in (*(getattr(transformers, f"AutoModelFor{head}") for head in heads), transformers.AutoModel):
        if type(config) in auto._model_mapping:
            found = auto._model_mapping[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise ValueError(f"transformers has no model for {type(config).__name__}.")


def _inputs_for(model: Any) -> tuple[dict[str, Sequence[int]], Callable[..., dict[str, Any]]]:
    """Return a transformers model's default sizes, and a function from sizes to random inputs."""
    config = model.config.get_text_config()

    def text(batch: int, seq_len: int) -> dict[str, Any]:
        ids = torch.randint(config.vocab_size, (batch, seq_len))
        inputs: dict[str, Any] = {"input_ids": ids} | ({"decoder_input_ids": ids} if config.is_encoder_decoder else {})
        return inputs | ({"use_cache": False} if hasattr(config, "use_cache") else {})

    def images(batch: int, image_size: int) -> dict[str, Any]:
        shape = batch, getattr(config, "num_channels", 3), image_size, image_size
        return {"pixel_values": torch.randn(shape).to(model.dtype)}

    if model.main_input_name == "input_ids":
        longest = min(1024, getattr(config, "max_position_embeddings", 1024) // 8 * 8 or 1)
        return {"batch": (1, 8), "seq_len": sorted({min(128, longest), longest})}, text
    if model.main_input_name == "pixel_values" and isinstance(side := getattr(config, "image_size", 224), int):
        return {"batch": (1, 32), "image_size": (side,)}, images
    raise UserError(
        f"{type(model).__name__} takes {model.main_input_name}, and only token ids and square images can be made up. "
        "Give module:function, a function that returns the model and its inputs."
    )


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)
    wanted = tensor.requires_grad
    return nn.Parameter(twin, wanted) if isinstance(tensor, nn.Parameter) else twin.requires_grad_(wanted)
