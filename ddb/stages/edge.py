"""Distill outputs/final into a small network. It opens no target label."""

from dataclasses import replace

from ddb.core.model_names import EDGE, EDGE_ENCODER, FINAL
from ddb.core.params_file import StageConfig
from ddb.core.paths import ProjectPaths
from ddb.methods.ckd import Teacher
from ddb.methods.edge import EDGE_DISTILLATION, EdgeConfig
from ddb.methods.offline_distillation import OfflineDistillation
from ddb.models.pretrained import fetch_encoder
from ddb.models.serialization import METADATA_NAME, ModelBundle, save_model
from ddb.models.weight_files import WeightFiles
from ddb.training.context import build_training_context
from ddb.training.evaluate_model import load_network
from ddb.training.offline_labels import build_offline_segment
from ddb.training.resumable_run import run_training
from ddb.training.train_model import build_model


def train_edge_model(config: StageConfig, paths: ProjectPaths) -> None:
    edge, weight_files = config.read(EDGE, EdgeConfig), config.read("weights", WeightFiles)
    train = edge.build_train_config(config.read("train.steps", int), config.read("train.seed", int))
    context = build_training_context(config, paths, EDGE, train)
    context = replace(context, sampling=edge.resize_sampling(context.sampling))
    if context.process_group.is_main_process:
        fetch_encoder(paths, edge.model, weight_files, "edge", paths.outputs / EDGE_ENCODER)
    context.process_group.barrier()
    network, metadata = build_model(context, EDGE_ENCODER, edge.model)
    metadata = metadata.model_copy(update={"scale": edge.resize_scale(metadata.scale)})

    def load_teachers() -> list[Teacher]:
        return [Teacher(load_network(paths, FINAL, context.runtime), None)]

    # The teacher labels whole images at its own scale, and the sampler resizes each crop.
    segment = build_offline_segment(context, load_teachers, EDGE_DISTILLATION, edge.max_images)
    method = OfflineDistillation(network, EDGE_DISTILLATION, context.runtime)
    with run_training(context, method, [segment], [EDGE_ENCODER, FINAL], "edge.rates") as log:
        if log:
            save_model(ModelBundle(network.eval(), metadata), context.output_directory)
            log.run.log_file(context.output_directory / METADATA_NAME)
