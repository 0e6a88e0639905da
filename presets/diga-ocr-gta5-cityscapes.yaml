# GTA5 to Cityscapes: DiGA on HRNet-W48 with OCR. DiGA does not disclose its settings for this.
extends: diga-gta5-cityscapes
includes: [ocr]
