"""The approximate arithmetic of each stage that encodes or trains, in floating-point operations."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from ddb.config.registry import list_candidates, list_models
from ddb.config.schema import ProjectConfig
from ddb.core import model_names as names
from ddb.engine.config import TrainOverrides
from ddb.engine.update_config import UpdateConfig
from ddb.models.build import build_segmenter
from ddb.models.config import ModelConfig, Normalization
from ddb.models.cyclegan import Translator

# Forward passes for each crop of a batch. A trained pass counts 3, with its backward pass.
TRAINED_PASS = 3
TRANSLATOR_PASSES = 6 * TRAINED_PASS
REPORTED_MODEL_COUNT = 4  # source-only and the last round
DIGA_PASSES = {names.WARM_UP: 11, names.SELF_TRAINING: 16, names.DISTILLED: 11}


class Task(NamedTuple):
    output: str  # below outputs/
    title: str  # of its progress bar
    item_count: int  # steps or crops
    item_flops: float
    scoring_flops: float = 0  # with a teacher's prototypes

    @property
    def total_flops(self) -> float:
        return self.item_count * self.item_flops + self.scoring_flops


class NetworkCost(NamedTuple):
    """For each pixel of a forward pass."""

    encoder_flops: float
    decoder_flops: float
    patch_size: int  # of a vision transformer, else 1

    @property
    def total_flops(self) -> float:
        return self.encoder_flops + self.decoder_flops


class _CpuLinspace(TorchFunctionMode):
    """MiT reads the values of its stochastic depth schedule, and a meta tensor has none."""

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        device = {"device": "cpu"} if function is torch.linspace else {}
        return function(*args, **(kwargs or {}) | device)


def _count_flops(function: Callable[..., object], *arguments: object) -> int:
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        function(*arguments)
    return counter.get_total_flops()


def compute_network_cost(model: ModelConfig, crop_size: tuple[int, int]) -> NetworkCost:
    with torch.device("meta"):
        with _CpuLinspace():
            network = build_segmenter(model.fit_to_crop(crop_size), 2, Normalization())
        network.to("meta").eval()
        images = torch.empty(1, 3, *map(network.compute_padded_side, crop_size))
        total_flops = _count_flops(network.forward_heads, images, torch.zeros(1, 2))
        encoder_flops = _count_flops(network.encoder, images)
    pixel_count = math.prod(images.shape[2:])
    return NetworkCost(
        encoder_flops / pixel_count,
        (total_flops - encoder_flops) / pixel_count,
        getattr(network.encoder, "patch_size", 1),
    )


class WorkPlan:
    def __init__(
        self,
        config: ProjectConfig,
        val_pixel_count: int,
        train_pixel_count: int = 0,
        selection_pixel_count: int = 0,
    ) -> None:
        """The counts are of the targets' images: scored, for prototypes, and to select a model."""
        self.config, self.val_pixel_count = config, val_pixel_count
        self.train_pixel_count, self.selection_pixel_count = (
            train_pixel_count,
            selection_pixel_count,
        )
        self.crop_size = config.sampling.crop_size
        is_update = "initial" in config.weights
        self.update = config.update if is_update else UpdateConfig(length=1, lr_scale=1)

    @cached_property
    def cost(self) -> NetworkCost:
        return compute_network_cost(self.config.model, self.crop_size)

    def list_tasks(self) -> Iterator[Task]:
        config, is_enabled = self.config, self.config.get_optional_stages()
        for output in filter(is_enabled.get, (names.SOURCE_FEATURES, names.TARGET_FEATURES)):
            domain = output.partition("/")[2]
            crop_count = self.update.scale_count(getattr(config.features, domain).crops)
            flops = self.cost.encoder_flops * math.prod(self.crop_size)
            yield Task(output, f"encode {domain}", crop_count, flops)
        if is_enabled[names.TRANSLATOR]:
            yield self._plan_translator()
        for model in list_models(config.rounds, is_enabled.__getitem__):
            if model in DIGA_PASSES:
                yield self._plan_diga(model)
            elif model != names.SOURCE_ONLY_BN:
                yield self._plan_ddb(model)
        if is_enabled[names.EDGE]:
            edge = config.edge
            cost = compute_network_cost(edge.model, (edge.crop, edge.crop))
            flops = 2 * TRAINED_PASS * edge.batch_size * edge.crop**2 * cost.total_flops
            steps = edge.build_train_config(config.train.steps, 0).steps
            yield Task(names.EDGE, names.EDGE, steps, flops)

    def count_final_flops(self) -> float:
        """Of model selection and the report. On cached features they are negligible."""
        config = self.config
        if config.features.enabled:
            return 0
        candidates = list_candidates(config.rounds, config.get_optional_stages().__getitem__)
        pixel_count = config.compares_candidates * len(candidates) * self.selection_pixel_count
        return (pixel_count + REPORTED_MODEL_COUNT * self.val_pixel_count) * self.cost.total_flops

    def _plan_translator(self) -> Task:
        translator = self.config.translator
        with torch.device("meta"):
            images = torch.empty(translator.batch_size, 3, *self.crop_size)
            flops = _count_flops(Translator(translator.network), images, "source")
        steps = TrainOverrides(length=translator.length).apply_to(self.config.train).steps
        return Task(names.TRANSLATOR, names.TRANSLATOR, steps, TRANSLATOR_PASSES * flops)

    def _plan_diga(self, output: str) -> Task:
        diga, passes = self.config.diga, DIGA_PASSES[output]
        overrides = {names.WARM_UP: diga.warm_up, names.SELF_TRAINING: diga.self_training}
        model = diga.distillation.model if output == names.DISTILLED else self.config.model
        return self._plan_training(output, overrides.get(output, diga.distillation), passes, model)

    def _plan_ddb(self, output: str) -> Task:
        config, (stage, round_name) = self.config, names.split_model_name(output)
        length, passes, model = self.update.length, TRAINED_PASS, config.model
        if stage == "student":
            length *= config.ckd.length
            passes = 2 * TRAINED_PASS + 2 * (not config.ckd.label_once.enabled)
        elif round_name or stage == names.SELF_TRAINED:
            if config.rounds.get(round_name) == names.LARGE:
                length, model = 1, config.large.model
            length *= config.dpdb.length
            if config.bridges[stage if round_name else "class"].self_training:
                passes += 1 + TRAINED_PASS * (1 + (config.dpdb.masking.weight > 0))
        overrides = TrainOverrides.model_construct(length=length)
        task = self._plan_training(output, overrides, passes, model, config.features.enabled)
        if stage in names.TEACHER_PATHS and config.ckd.adaptive and not config.features.enabled:
            prototype_flops = self.train_pixel_count * self._get_cost(model).total_flops
            return task._replace(scoring_flops=task.scoring_flops + prototype_flops)
        return task

    def _get_cost(self, model: ModelConfig) -> NetworkCost:
        is_main_network = model is self.config.model
        return self.cost if is_main_network else compute_network_cost(model, self.crop_size)

    def _plan_training(
        self,
        output: str,
        overrides: TrainOverrides,
        passes: int,
        model: ModelConfig,
        uses_features: bool = False,
    ) -> Task:
        train, cost = overrides.apply_to(self.config.train), self._get_cost(model)
        pixel_count, pixel_flops = math.prod(self.crop_size), cost.total_flops
        scoring_flops = pixel_flops
        if uses_features:
            pixel_count = min(pixel_count, (self.config.features.patches * cost.patch_size) ** 2)
            pixel_flops = cost.decoder_flops
            if output != names.SOURCE_ONLY:  # which fills the cache of the val images' encodings
                scoring_flops = cost.decoder_flops
        scoring_flops *= self.val_pixel_count * sum(zoom**2 for zoom in model.test_zooms)
        step_flops = passes * train.batch_size * pixel_count * pixel_flops
        return Task(output, output, train.steps, step_flops, scoring_flops)
