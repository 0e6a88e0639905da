"""Train the CycleGAN that DiGA and DDB's bridges share."""

from dataclasses import replace

from ddb.core.model_names import TRANSLATOR
from ddb.core.params_file import StageConfig
from ddb.core.paths import ProjectPaths
from ddb.data.samplers import RareClassConfig, SamplingConfig
from ddb.engine.config import TrainConfig, TrainOverrides
from ddb.evaluation.records import StageRecord
from ddb.methods.cyclegan import DECAY_POWER, CycleGan, TranslatorConfig, TranslatorSampler
from ddb.models.cyclegan import Translator, save_translator
from ddb.models.discriminators import PerceptualLoss
from ddb.models.weight_files import WeightFiles, get_local_weights_path
from ddb.training.context import build_labeled_sampler, build_target_sampler, build_training_context
from ddb.training.resumable_run import run_training


def train_translator(config: StageConfig, paths: ProjectPaths) -> None:
    translator_config = config.read("translator", TranslatorConfig)
    steps, seed = config.read("train.steps", int), config.read("train.seed", int)
    train = TrainConfig(steps=steps, seed=seed, warmup_share=0, decay_power=DECAY_POWER)
    train = TrainOverrides(length=translator_config.length).apply_to(train)
    train = train.model_copy(update={"batch_size": translator_config.batch_size})
    context = build_training_context(config, paths, TRANSLATOR, train)
    context = replace(context, sampling=_make_sampling_uniform(context.sampling))

    vgg_path = get_local_weights_path(paths, config.read("weights", WeightFiles), "perceptual")
    manifest, perceptual = context.open_datasets("sources")[0].manifest, None
    if translator_config.weights.perceptual:
        perceptual = PerceptualLoss(True, vgg_path, manifest.channel_count, manifest.has_rgb)
    translator = Translator(translator_config.network, manifest.channel_count)
    method = CycleGan(translator, translator_config, context.runtime, perceptual)
    sampler = TranslatorSampler(build_labeled_sampler(context), build_target_sampler(context))
    with run_training(context, method, sampler, ["weights/perceptual"] * bool(vgg_path)) as log:
        if log:
            save_translator(translator, context.output_directory)
            record: StageRecord = log.build_record()
            record.save(paths, TRANSLATOR)


def _make_sampling_uniform(sampling: SamplingConfig) -> SamplingConfig:
    """If source crops were selected by content, the discriminators would learn that, not style."""
    overrides = {"max_class_share": 1, "rare_classes": RareClassConfig(enabled=False)}
    return sampling.copy_without_jitter().model_copy(update=overrides)
