# A stage depends on its code through outputs/code/<script>.txt, which `check` writes.
# It lists exactly the sections of params.yaml that it reads, `runtime` aside.
# A stage that depends on outputs/switches/ does nothing unless params.yaml enables it.
stages:
  check:
    cmd: python -m pipelines.check
    meta: {ddb_project_format: 4}
    deps:
      - pipelines
      - remote://ddb-package
      - remote://ddb-torch
      - remote://ddb-timm
      - remote://ddb-segmentation_models_pytorch
    params:
      - params.yaml:
    outs:
      - outputs/code:
          cache: false
      - outputs/switches:
          cache: false
      - outputs/styles/none:
          cache: false
      - outputs/styles/fda:
          cache: false
      - outputs/styles/reinhard:
          cache: false
      - outputs/weights/README:
          cache: false

  generate:
    foreach: ${generate}
    do:
      cmd: python -m pipelines.generate ${key}
      deps: [outputs/code/generate.txt]
      params: ["generate.${key}"]
      outs: ["data/generated/${key}"]

  prepare_source:
    foreach: ${sources}
    do:
      cmd: python -m pipelines.prepare sources ${key}
      deps: [outputs/code/prepare.txt, "${item.path}"]
      params: [data, "sources.${key}"]
      outs: ["data/prepared/sources/${key}", "outputs/records/sources_${key}.json"]

  prepare_target:
    foreach: ${targets}
    do:
      cmd: python -m pipelines.prepare targets ${key}
      deps: [outputs/code/prepare.txt, "${item.path}"]
      params: [data, "targets.${key}"]
      outs: ["data/prepared/targets/${key}", "outputs/records/targets_${key}.json"]

  catalog:
    cmd: python -m pipelines.catalog
    deps: [outputs/code/catalog.txt, data/prepared, class_order.yaml]
    params:
      - sources
      - targets
      - classes
      - oracle
      - report
      - final.holdout_share
      - dpdb.feature_distance
      - dpdb.feature_classes
    outs: [data/catalog.json, data/source_catalog.json, data/target_labels.txt]

  weights:
    foreach: ${weights}
    do:
      cmd: python -m pipelines.weights ${key}
      deps: [outputs/code/weights.txt, "${item}"]
      params: ["weights.${key}"]
      outs: ["outputs/weights/${key}"]

  pretrained:
    cmd: python -m pipelines.pretrained
    deps: [outputs/code/pretrained.txt, outputs/weights]
    params: [model, weights, update]
    outs: [outputs/pretrained, outputs/records/pretrained.json]

  large:
    cmd: python -m pipelines.large
    deps: [outputs/code/large.txt, outputs/switches/large.txt, outputs/weights]
    params: [large, weights]
    outs: [outputs/large, outputs/records/large.json]

  encode_source:
    cmd: python -m pipelines.encode_source
    deps:
      - outputs/code/encode_source.txt
      - outputs/switches/features_source.txt
      - data/source_catalog.json
      - outputs/pretrained
    params: [model, sampling, features.source]
    outs: [outputs/features/source, outputs/records/features_source.json]

  encode_target:
    cmd: python -m pipelines.encode_target
    deps:
      - outputs/code/encode_target.txt
      - outputs/switches/features_target.txt
      - data/catalog.json
      - outputs/pretrained
    params: [model, sampling, features.target]
    outs: [outputs/features/target, outputs/records/features_target.json]

  source_only:
    cmd: python -m pipelines.source_only
    deps:
      - outputs/code/source_only.txt
      - data/source_catalog.json
      - outputs/pretrained
      - outputs/features/source
    params: [model, sampling, train, features.enabled, features.patches, loss]
    outs: [outputs/source_only, outputs/records/source_only.json]

  source_only_bn:
    cmd: python -m pipelines.source_only_bn
    deps:
      - outputs/code/source_only_bn.txt
      - outputs/switches/source_only_bn.txt
      - data/catalog.json
      - outputs/pretrained/normalisation.json
      - outputs/source_only
    params: [model, sampling, train]
    outs: [outputs/source_only_bn, outputs/records/source_only_bn.json]

  oracle:
    cmd: python -m pipelines.oracle
    deps:
      - outputs/code/oracle.txt
      - outputs/switches/oracle.txt
      - data/catalog.json
      - data/target_labels.txt
      - outputs/pretrained
    params: [model, sampling, train, features.enabled, features.patches, loss, features.source]
    outs: [outputs/oracle, outputs/records/oracle.json]

  translator:
    cmd: python -m pipelines.translator
    deps:
      - outputs/code/translator.txt
      - outputs/switches/translator.txt
      - data/catalog.json
      - outputs/weights
    params: [weights, sampling, train.steps, train.seed, translator]
    outs: [outputs/styles/cyclegan, outputs/records/translator.json]

  diga_warm_up:
    cmd: python -m pipelines.diga_warm_up
    deps:
      - outputs/code/diga_warm_up.txt
      - outputs/switches/diga_warm_up.txt
      - data/catalog.json
      - outputs/pretrained
      - outputs/styles/${diga.shared.style}
    params: [model, sampling, train, loss, diga.mode, diga.shared, diga.warm_up]
    outs: [outputs/diga/warm_up, outputs/records/diga_warm_up.json]

  diga_labels:
    cmd: python -m pipelines.diga_labels
    deps:
      - outputs/code/diga_labels.txt
      - outputs/switches/diga_warm_labels.txt
      - data/catalog.json
      - outputs/styles/${diga.shared.style}
      - outputs/diga/warm_up
    params: [sampling, train.seed, diga.mode, diga.shared, diga.warm_up.augment, diga.centroids]
    outs: [outputs/diga/warm_labels, outputs/records/diga_warm_labels.json]

  diga_self_training:
    cmd: python -m pipelines.diga_self_training
    deps:
      - outputs/code/diga_self_training.txt
      - outputs/switches/diga_self_training.txt
      - data/catalog.json
      - outputs/pretrained/normalisation.json
      - outputs/styles/${diga.shared.style}
      - outputs/diga/warm_up
      - outputs/diga/warm_labels
    params:
      [model, sampling, train, loss, diga.mode, diga.shared, diga.centroids, diga.self_training]
    outs: [outputs/diga/self_training, outputs/records/diga_self_training.json]

  diga_distillation:
    cmd: python -m pipelines.diga_distillation
    deps:
      - outputs/code/diga_distillation.txt
      - outputs/switches/diga_distilled.txt
      - data/catalog.json
      - outputs/diga/self_training
      - outputs/weights
    params: [weights, sampling, train, loss, diga.distillation]
    outs: [outputs/diga/distilled, outputs/diga/encoder, outputs/records/diga_distilled.json]

  self_training:
    cmd: python -m pipelines.self_training
    deps:
      - outputs/code/self_training.txt
      - outputs/switches/self_training.txt
      - data/catalog.json
      - outputs/pretrained
      - outputs/features/source
      - outputs/features/target
      - outputs/styles/${bridges.class.style}
    params: [model, sampling, train, features.enabled, features.patches, loss, dpdb, bridges.class]
    outs: [outputs/self_training, outputs/records/self_training.json]

  region_teacher:
    foreach: ${rounds}
    do:
      cmd: python -m pipelines.teacher ${key} region
      deps:
        - outputs/code/teacher.txt
        - data/catalog.json
        - outputs/pretrained
        - outputs/features/source
        - outputs/features/target
        - outputs/${item}
        - outputs/styles/${bridges.region.style}
      params:
        - model
        - sampling
        - train
        - features.enabled
        - features.patches
        - loss
        - dpdb
        - bridges.region
        - rounds.${key}
      outs: ["outputs/${key}/region", "outputs/records/${key}_region.json"]

  class_teacher:
    foreach: ${rounds}
    do:
      cmd: python -m pipelines.teacher ${key} class
      deps:
        - outputs/code/teacher.txt
        - data/catalog.json
        - outputs/pretrained
        - outputs/features/source
        - outputs/features/target
        - outputs/${item}
        - outputs/styles/${bridges.class.style}
      params:
        - model
        - sampling
        - train
        - features.enabled
        - features.patches
        - loss
        - dpdb
        - bridges.class
        - rounds.${key}
      outs: ["outputs/${key}/class", "outputs/records/${key}_class.json"]

  prototypes:
    matrix:
      round: ${rounds}
      path: [region, class]
    cmd: python -m pipelines.prototypes ${item.round} ${item.path}
    deps:
      - outputs/code/prototypes.txt
      - data/catalog.json
      - outputs/features/target
      - outputs/${item.round}/${item.path}
    params: [prototypes, ckd.adaptive, features.enabled]
    outs:
      - outputs/${item.round}/${item.path}_prototypes.safetensors
      - outputs/records/${item.round}_${item.path}_prototypes.json

  student:
    foreach: ${rounds}
    do:
      cmd: python -m pipelines.student ${key}
      deps:
        - outputs/code/student.txt
        - data/catalog.json
        - outputs/pretrained
        - outputs/features/source
        - outputs/features/target
        - outputs/${key}/region
        - outputs/${key}/class
        - outputs/${key}/region_prototypes.safetensors
        - outputs/${key}/class_prototypes.safetensors
      params: [model, sampling, train, features.enabled, features.patches, loss, ckd]
      outs: ["outputs/${key}/student", "outputs/records/${key}_student.json"]

  score:
    foreach: ${scores}
    do:
      cmd: python -m pipelines.score ${key}
      deps:
        - outputs/code/score.txt
        - data/catalog.json
        - data/target_labels.txt
        - outputs/${item[0]}
        - outputs/${item[-1]}/model.safetensors
      params: ["scores.${key}"]
      outs: ["outputs/scores/${key}.json"]
      metrics:
        - reports/scores/${key}.json:
            cache: false

  # Every model has a record, so that directory covers any number of rounds.
  final:
    cmd: python -m pipelines.final
    deps: [outputs/code/final.txt, data/catalog.json, outputs/records]
    params: [rounds, diga.enabled, diga.mode, final, sampling]
    outs: [outputs/final, outputs/choice.json]

  register:
    cmd: python -m pipelines.register
    deps: [outputs/code/register.txt, outputs/final, outputs/choice.json, data/target_labels.txt]
    outs:
      - outputs/registered.txt:
          cache: false

  report:
    cmd: python -m pipelines.report
    deps:
      - outputs/code/report.txt
      - data/catalog.json
      - data/target_labels.txt
      - outputs/records
      - outputs/pretrained
      - outputs/source_only
      - outputs/final
      - outputs/choice.json
    params: [rounds, diga.enabled, diga.mode, report]
    outs: [reports/index.html]
    metrics:
      - reports/summary.json:
          cache: false
    plots:
      - reports/per_class.csv:
          cache: false
          template: bar_horizontal
          x: final
          y: class

  edge:
    cmd: python -m pipelines.edge
    deps:
      - outputs/code/edge.txt
      - outputs/switches/edge.txt
      - data/catalog.json
      - outputs/final
      - outputs/weights
    params: [weights, sampling, train.steps, train.seed, edge]
    outs: [outputs/edge, outputs/edge_encoder]

  edge_scores:
    cmd: python -m pipelines.edge_scores
    deps:
      - outputs/code/edge_scores.txt
      - outputs/switches/edge_scores.txt
      - data/catalog.json
      - data/target_labels.txt
      - outputs/final
      - outputs/edge
    params: [edge.scale_factor]
    outs: [outputs/edge_scores]
    metrics:
      - reports/edge.json:
          cache: false
