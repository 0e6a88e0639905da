# SYNTHIA to Cityscapes: DiGA on HRDA. DiGA does not disclose its settings, so these are HRDA's.
extends: hrda-synthia-cityscapes
includes: [diga-synthia, diga]
