# DiGA's stages in place of a preset's own self-training, with that preset's steps and optimizer.
self_training.enabled: false
dpdb.feature_distance: 0.0
diga.enabled: true
diga.warm_up.length: 1.0
diga.warm_up.batch_size: null
