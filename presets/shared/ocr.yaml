# HRNet-W48 with OCR, at the settings of DiGA's semi-supervised scripts.
model.architecture: ocr
model.encoder: tu-hrnet_w48
train.encoder_lr: 0.001
train.head_lr: 0.001
train.decay_power: 1.0
sampling.crop_width: 1024
