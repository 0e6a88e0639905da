# GTA5 to Cityscapes and Mapillary Vistas, at DDB's settings.
extends: gta5-cityscapes
targets:
  cityscapes: {path: data/raw/cityscapes, layout: cityscapes, scale: {short: 512, long: 1024}}
  mapillary: {path: data/raw/mapillary, layout: mapillary-1.2, scale: {short: 512, long: null}, val_scale: {short: 512, long: 1024}, val_mask_scale: 0.5}
