# The demo: synthetic streets, from day to dusk, in about two minutes on a CPU.
extends: cpu-paper
sources:
  day: {path: data/generated/day, layout: folder}
targets:
  dusk: {path: data/generated/dusk, layout: folder}
data.scale: {short: 96, long: null, factor: null, gsd: null}
# On 64-pixel crops, ResNet-18's last stage has 2x2 cells and three quarters of the weights.
model.options:
  encoder_depth: 4
  decoder_pyramid_channels: 32
  decoder_segmentation_channels: 32
  decoder_dropout: 0.1
train.steps: 60
train.encoder_lr: 0.0003
train.head_lr: 0.003
sampling.crop: 64
sampling.rare_classes.temperature: 0.5
sampling.equal_sources: true
runtime.log_points: 20
dpdb.ema_momentum: 0.9
dpdb.confidence_threshold: 0.9
ckd.start: class
ckd.length: 0.5
large.model.options: {window: 64, patch_size: 8, decoder_channels: 64}
final.choose: infomax
generate:
  day: {look: day, train: 200, val: 0, seed: 1}
  dusk: {look: dusk, train: 100, val: 40, seed: 2}
