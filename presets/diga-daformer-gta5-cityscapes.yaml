# GTA5 to Cityscapes: DiGA on DAFormer. DiGA does not disclose its settings, so these are DAFormer's.
extends: daformer-gta5-cityscapes
includes: [diga]
