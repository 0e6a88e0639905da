# SYNTHIA to Cityscapes, with HRDA's network and self-training. MiT's license is non-commercial.
extends: hrda-gta5-cityscapes
includes: [synthia-16-classes]
sources:
  synthia: {path: data/raw/synthia, layout: synthia, scale: {short: 1520, long: 2560}}
