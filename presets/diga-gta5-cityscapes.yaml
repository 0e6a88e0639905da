# GTA5 to Cityscapes, at DiGA's settings.
extends: gta5-cityscapes
sources:
  gta5: {path: data/raw/gta5, layout: gta5, scale: {short: 1052, long: 1914}}
targets:
  cityscapes: {path: data/raw/cityscapes, layout: cityscapes, scale: {short: 1024, long: 2048}}
data.scale: {short: 1024, long: 2048, factor: null, gsd: null}
model.architecture: diga
model.encoder: tu-resnet101.tv_in1k
model.test_zooms: [1.0, 0.5]
train.steps: 80000
train.batch_size: 3
train.optimiser: sgd
train.encoder_lr: 0.00075
train.head_lr: 0.0025
train.weight_decay: 0.0005
train.warmup_share: 0.0
train.decay_power: 0.9
rounds: {}
sampling.crop_width: 896
sampling.zoom.source: [1.0, 0.68]
sampling.zoom.target: [1.0, 0.5]
sampling.zoom.jitter: 0.3
sampling.max_class_share: 0.98
diga.enabled: true
diga.self_training.length: 2.0
diga.distillation.lr_scale: 1.0
diga.distillation.encoder_lr: 0.0006
diga.distillation.head_lr: 0.006
diga.distillation.weight_decay: 0.0002
