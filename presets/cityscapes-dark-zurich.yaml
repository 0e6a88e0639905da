# Cityscapes to Dark Zurich, at DDB's settings.
extends: gta5-cityscapes
sources:
  cityscapes: {path: data/raw/cityscapes, layout: cityscapes, scale: {short: 512, long: 1024}}
targets:
  dark_zurich: {path: data/raw/dark_zurich, layout: dark-zurich, scale: {short: 540, long: 960}}
