# SYNTHIA to Cityscapes: DiGA on DAFormer. DiGA does not disclose its settings, so these are DAFormer's.
extends: daformer-synthia-cityscapes
includes: [diga-synthia, diga]
