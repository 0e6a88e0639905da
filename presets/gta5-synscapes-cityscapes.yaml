# GTA5 and Synscapes to Cityscapes, at DDB's settings.
extends: gta5-cityscapes
sources:
  gta5: {path: data/raw/gta5, layout: gta5, scale: {short: 720, long: 1280}}
  synscapes: {path: data/raw/synscapes, layout: synscapes, scale: {short: 720, long: 1280}}
