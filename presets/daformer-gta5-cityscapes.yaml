# GTA5 to Cityscapes, with DAFormer's network and self-training. MiT's license is non-commercial.
extends: gta5-cityscapes
model.architecture: daformer
model.encoder: mit_b5
train.batch_size: 2
train.decay_encoder_norms: false
rounds: {}
self_training.enabled: true
sampling.rare_classes.enabled: true
sampling.target_margins: {top: 0.0293, bottom: 0.2344, sides: 0.0}
dpdb.ema_momentum: 0.999
dpdb.feature_distance: 0.005
dpdb.feature_classes:
  [traffic light, traffic sign, person, rider, car, truck, bus, train, motorcycle, bicycle]
