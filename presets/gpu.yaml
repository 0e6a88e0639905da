# Any dataset, on one GPU: DDB on a fine-tuned DINOv2-B, with the settings of VFM-UDA++.
extends: gta5-cityscapes
sources: {}
targets: {}
data.scale: {short: 512, long: null, factor: null, gsd: null}
model.architecture: light
model.encoder: tu-vit_base_patch14_dinov2.lvd142m
model.options: {window: 512, patch_size: 16, decoder_channels: 128}
train.steps: 2000
train.freeze_statistics: true
train.encoder_lr: 1e-05
train.layer_decay: 0.9
train.head_lr: 0.0001
rounds: {r1: pretrained}
sampling.zoom.source: [0.9, 1.0, 1.1]
sampling.zoom.target: [0.9, 1.0, 1.1]
sampling.rare_classes.enabled: true
sampling.rare_classes.temperature: 0.05
sampling.equal_sources: true
runtime.log_points: 200
dpdb.distort_source: true
dpdb.ema_momentum: 0.999
dpdb.later_lr_scale: 0.5
dpdb.flip_teacher: true
dpdb.masking.weight: 1.0
ckd.start: class
ckd.length: 0.5
ckd.lr_scale: 0.5
edge.crop: 256
edge.batch_size: 8
edge.max_images: 2000
final.choose: estimate
final.holdout_share: 0.1
