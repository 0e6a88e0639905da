# The paper's recipe, at a laptop's budget.
extends: base
train.freeze_statistics: false
rounds: {r1: pretrained, r2: r1/student}
sampling.equal_sources: false
bridges.region.self_training: true
bridges.class.self_training: true
dpdb.distort_source: false
ckd.start: pretrained
ckd.label_once.enabled: false
ckd.label_once.zooms: [1.0]
ckd.label_once.source_weight: 1.0
ckd.adaptive: true
final.choose: last
