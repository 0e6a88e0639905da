# SYNTHIA to Cityscapes, with DAFormer's network and self-training. MiT's license is non-commercial.
extends: daformer-gta5-cityscapes
includes: [synthia-16-classes]
sources:
  synthia: {path: data/raw/synthia, layout: synthia, scale: {short: 760, long: 1280}}
