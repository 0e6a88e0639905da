# SYNTHIA to Cityscapes: DiGA on HRNet-W48 with OCR. DiGA does not disclose its settings for this.
extends: diga-synthia-cityscapes
includes: [ocr]
