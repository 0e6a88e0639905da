# Any dataset, on a laptop: DDB on the cached features of a frozen DINOv2-S.
extends: base
data.scale: {short: 504, long: null, factor: null, gsd: null}
model.architecture: frozen
model.encoder: tu-vit_small_patch14_dinov2.lvd142m
model.options: {window: 336, blocks: [3, 6, 9, 11, 12]}
model.test_zooms: [1.0, 1.333]
features.enabled: true
train.steps: 300
train.batch_size: 6
train.head_lr: 0.002
train.weight_decay: 0.05
loss.class_weight_power: 0.35
loss.iou_weight: 1.0
rounds: {r1: source_only}
sampling.crop: 336
sampling.zoom.source: [0.8, 1.0, 1.0, 1.2, 1.4, 1.7]
sampling.max_class_share: 1.0
sampling.rare_classes.min_crop_share: 0.015
runtime.log_points: 20
bridges.region.self_training: true
bridges.class.self_training: true
dpdb.length: 0.6
dpdb.ema_momentum: 0.97
dpdb.confidence_threshold: 0.9
dpdb.later_lr_scale: 0.6
dpdb.weighting: class
ckd.start: region
ckd.length: 0.3
ckd.lr_scale: 0.25
ckd.label_once.enabled: false
ckd.adaptive: true
edge.length: 3.0
final.choose: estimate
final.holdout_share: 0.1
