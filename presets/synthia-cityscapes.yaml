# SYNTHIA to Cityscapes, at DDB's settings.
# SYNTHIA has no terrain, truck or train, so the plain mean is the 16-class score.
extends: gta5-cityscapes
sources:
  synthia: {path: data/raw/synthia, layout: synthia, scale: {short: 760, long: 1280}}
report.means_without: {13_classes: [terrain, truck, train, wall, fence, pole]}
