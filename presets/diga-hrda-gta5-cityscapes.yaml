# GTA5 to Cityscapes: DiGA on HRDA. DiGA does not disclose its settings, so these are HRDA's.
extends: hrda-gta5-cityscapes
includes: [diga]
