# Cityscapes to ACDC, at DDB's settings.
extends: gta5-cityscapes
sources:
  cityscapes: {path: data/raw/cityscapes, layout: cityscapes, scale: {short: 512, long: 1024}}
targets:
  acdc: {path: data/raw/acdc, layout: acdc, scale: {short: 540, long: 960}}
