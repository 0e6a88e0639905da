# SYNTHIA to Cityscapes, at DiGA's settings.
# SYNTHIA has no terrain, truck or train, and their pixels in Cityscapes are ignored.
extends: diga-gta5-cityscapes
includes: [diga-synthia, synthia-16-classes]
sources:
  synthia: {path: data/raw/synthia, layout: synthia, scale: {short: 1140, long: 1920}}
sampling.zoom.source: [1.0, 1.0, 0.667]
sampling.zoom.target: [1.0, 1.0, 0.5]
