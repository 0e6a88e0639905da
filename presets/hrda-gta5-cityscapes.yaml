# GTA5 to Cityscapes, with HRDA's network and self-training. MiT's license is non-commercial.
extends: daformer-gta5-cityscapes
sources:
  gta5: {path: data/raw/gta5, layout: gta5, scale: {short: 1440, long: 2560}}
targets:
  cityscapes: {path: data/raw/cityscapes, layout: cityscapes, scale: {short: 1024, long: 2048}}
data.scale: {short: 1024, long: 2048, factor: null, gsd: null}
model.architecture: hrda
sampling.crop: 1024
sampling.target_margins.sides: 0.0146
