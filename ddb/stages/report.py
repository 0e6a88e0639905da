"""Gather all scores into reports/, the terminal and one summary run."""

import json
from collections.abc import Mapping
from functools import partial

from ddb.config.registry import list_models
from ddb.core.classes import Classes
from ddb.core.console import log_info, print_table
from ddb.core.model_names import FINAL, SOURCE_ONLY, TRANSLATOR, flatten_model_name, sort_rounds
from ddb.core.params_file import StageConfig, flatten_dict
from ddb.core.paths import ProjectPaths
from ddb.data.catalog import Catalog, read_catalog
from ddb.data.prepared_dataset import PreparedDataset
from ddb.engine.config import RuntimeConfig
from ddb.engine.runtime import disable_malloc_trim
from ddb.evaluation.metrics import ReportConfig
from ddb.evaluation.model_selection import SelectionResult
from ddb.evaluation.records import has_run, read_record
from ddb.models.segmenter import Segmenter
from ddb.report.blocks import ReportHeader
from ddb.report.builder import ReportBuilder
from ddb.report.charts import plot_miou
from ddb.report.estimate_sections import (
    build_estimate_table,
    compute_estimate_metrics,
    describe_estimate,
    describe_missing_estimate,
)
from ddb.report.findings import describe_better_model, describe_score, describe_selection
from ddb.report.previews import render_prediction_preview
from ddb.report.summary import (
    ScoresByModel,
    build_class_iou_table,
    build_model_table,
    compute_summary_metrics,
    write_class_iou_csv,
)
from ddb.report.update_finding import describe_update
from ddb.stages.select_model import read_is_generalization
from ddb.tracking.run import start_run
from ddb.tracking.summary_run import log_summary
from ddb.tracking.variant import get_variant_tags
from ddb.training.device import select_runtime
from ddb.training.evaluate_model import evaluate_on_targets, get_current_scores, load_network


def write_report(config: StageConfig, paths: ProjectPaths) -> None:
    disable_malloc_trim()
    # From the config, since outputs/ may hold rounds that have been removed.
    rounds = sort_rounds(config.read("rounds", dict))
    is_generalization = read_is_generalization(config)
    models = list(list_models(rounds, partial(has_run, paths)))
    diga_models = [model for model in models if model.startswith("diga/")]
    catalog, runtime = read_catalog(paths), select_runtime(config.read("runtime", RuntimeConfig))
    sources = catalog.open_datasets(paths, "sources")
    targets = catalog.open_datasets(paths, "targets")
    selection = SelectionResult.model_validate_json(paths.selection.read_bytes())
    report_config, final = config.read("report", ReportConfig), flatten_model_name(selection.model)

    results = {
        flatten_model_name(model): get_current_scores(paths, [model], catalog, runtime)
        for model in models
    }
    if diga_models:
        results["diga"] = results[flatten_model_name(diga_models[-1])]
    results[FINAL] = results[final]
    last_round = [model for model in models if rounds and model.startswith(f"{rounds[-1]}/")]
    networks = {
        flatten_model_name(model): load_network(paths, model, runtime)
        for model in dict.fromkeys([SOURCE_ONLY, *(last_round or diga_models), selection.model])
    }
    compared = {SOURCE_ONLY: networks[SOURCE_ONLY], FINAL: networks[final]}
    single_scale_results = _evaluate_at_single_scale(compared, catalog.classes, targets)
    metrics = compute_summary_metrics(results, report_config) | compute_summary_metrics(
        single_scale_results, report_config
    )

    paths.reports.mkdir(exist_ok=True)
    summary = metrics | compute_estimate_metrics(selection)
    rounded = {key: round(value, 2) for key, value in summary.items()}
    (paths.reports / "summary.json").write_text(json.dumps(rounded, indent=2) + "\n")
    write_class_iou_csv(results, paths.reports / "per_class.csv")
    records = {flatten_model_name(name): read_record(paths, name) for name in (TRANSLATOR, *models)}
    teachers = (f"{rounds[-1]}_region", f"{rounds[-1]}_class") if rounds else None
    findings = [
        *describe_update(paths),
        *describe_estimate(selection),
        describe_score(results, final),
        describe_selection(selection, is_generalization),
        *describe_better_model(results, models),
        *([] if metrics else describe_missing_estimate(selection, is_generalization)),
    ]
    report = ReportBuilder(
        catalog.classes,
        sources,
        targets,
        results,
        metrics,
        report_config.means_without,
        records,
        networks,
        selection,
        teachers,
    )
    findings = report.write_html(
        paths.reports / "index.html", _build_header(paths, catalog), findings
    )

    with start_run(paths, "summary", "summary", flatten_dict(config.values), models) as run:
        log_summary(run, results, rounded, rounds, selection)
        if metrics:
            run.log_image(
                "miou_by_stage",
                plot_miou({name: metrics[name] for name in map(flatten_model_name, models)}),
            )
        for target in targets:
            preview = render_prediction_preview(compared, catalog.classes, target)
            run.log_image(f"predictions_on_{target.name}", preview)
        for name in ("summary.json", "per_class.csv", "index.html"):
            run.log_file(paths.reports / name)
    if selection.estimates:
        print_table("IoU estimated without target labels", *build_estimate_table(selection))
    for name in results[FINAL]:
        print_table(f"IoU by class on {name}", *build_class_iou_table(results, name))
    if metrics:
        print_table("mIoU on the targets", *build_model_table(results))
    log_info("\n".join([*findings, f"See {paths.reports / 'index.html'}, or run `ddb ui`."]))


def _evaluate_at_single_scale(
    networks: Mapping[str, Segmenter], classes: Classes, targets: list[PreparedDataset]
) -> ScoresByModel:
    """Multi-scale testing raises mIoU by itself, so the single-scale score is reported too."""
    results = {}
    if any(len(network.scale_factors) > 1 for network in networks.values()):
        for name, network in networks.items():
            scale_factors, network.scale_factors = network.scale_factors, [1]
            label = f"{name}_single_scale"
            results[label] = evaluate_on_targets(label, network, classes, targets)
            network.scale_factors = scale_factors
    return results


def _build_header(paths: ProjectPaths, catalog: Catalog) -> ReportHeader:
    """The variant has the name that its MLflow runs have."""
    tags = get_variant_tags(paths)
    variant = ": ".join(dict.fromkeys(filter(None, (tags["variant"], tags["changes"]))))
    sources, targets = (", ".join(names) or "none" for names in catalog.digests.values())
    return ReportHeader(
        paths.root.name, f"Variant {variant}. Sources: {sources}. Targets: {targets}."
    )
