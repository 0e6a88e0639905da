# GTA5 to Cityscapes, at DDB's settings.
extends: base
sources:
  gta5: {path: data/raw/gta5, layout: gta5, scale: {short: 720, long: 1280}}
targets:
  cityscapes: {path: data/raw/cityscapes, layout: cityscapes, scale: {short: 512, long: 1024}}
data.scale: {short: 512, long: 1024, factor: null, gsd: null}
model.architecture: paper
model.encoder: tu-resnet101c
model.options: {}
train.steps: 40000
train.freeze_statistics: false
train.encoder_lr: 6e-05
train.layer_decay: 1.0
train.head_lr: 0.0006
rounds: {r1: pretrained, r2: r1/student}
sampling.crop: 512
sampling.rare_classes.enabled: false
sampling.rare_classes.temperature: 0.01
sampling.equal_sources: false
runtime.log_points: 400
runtime.checkpoint_minutes: 5
bridges.region.self_training: true
bridges.class.self_training: true
dpdb.distort_source: false
dpdb.later_lr_scale: 0.1
dpdb.masking.block: 32
ckd.start: pretrained
ckd.label_once.enabled: false
ckd.label_once.zooms: [1.0]
ckd.label_once.source_weight: 1.0
ckd.adaptive: true
final.choose: last
large.model.encoder: tu-vit_large_patch14_dinov2.lvd142m
large.model.options: {window: 512, patch_size: 16, decoder_channels: 128}
large.rates: {encoder_lr: 2e-05, layer_decay: 0.9, head_lr: 0.0002}
translator.length: 0.625
translator.lr: 0.0001
translator.network: {width: 64, blocks: 4, gain_only: false}
translator.weights.cycle: 10.0
translator.weights.edge: 20.0
translator.weights.identity: 0.001
translator.weights.perceptual: 0.1
diga.shared.ema_momentum: 0.999
diga.self_training.lr_scale: 1.0
diga.self_training.centroid_momentum: 0.9999
diga.distillation.model.encoder: tu-vit_base_patch14_dinov2.lvd142m
diga.distillation.model.options: {patch_size: 16, img_size: 512}
