# GTA5 to Cityscapes on DINOv2-L, after VFM-UDA++. Not yet run.
extends: gta5-cityscapes
sources:
  gta5: {path: data/raw/gta5, layout: gta5, scale: {short: 1440, long: 2620}}
targets:
  cityscapes: {path: data/raw/cityscapes, layout: cityscapes, scale: {short: 1024, long: 2048}}
data.scale: {short: 1024, long: 2048, factor: null, gsd: null}
model.architecture: light
model.encoder: tu-vit_large_patch14_dinov2.lvd142m
model.options: {window: 1024, patch_size: 16, decoder_channels: 256}
train.batch_size: 8
train.encoder_lr: 1.4e-05
train.layer_decay: 0.9
train.head_lr: 0.00014
rounds: {r1: pretrained}
sampling.crop: 1024
sampling.zoom.source: [0.9, 1.0, 1.1]
sampling.zoom.target: [0.9, 1.0, 1.1]
sampling.rare_classes.enabled: true
sampling.rare_classes.temperature: 0.05
sampling.target_margins.top: 0.03
sampling.target_margins.bottom: 0.25
sampling.target_margins.sides: 0.03
dpdb.distort_source: true
dpdb.ema_momentum: 0.999
dpdb.flip_teacher: true
dpdb.masking.weight: 1.0
dpdb.masking.block: 64
dpdb.feature_distance: 0.1
ckd.start: class
ckd.length: 0.25
ckd.lr_scale: 0.5
ckd.label_once.enabled: true
ckd.adaptive: false
final.choose: infomax
