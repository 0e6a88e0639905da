# DiGA's training settings for SYNTHIA.
translator.weights.identity: 0.025
diga.shared.hard_examples.enabled: true
diga.warm_up.length: 0.75
diga.warm_up.batch_size: 4
diga.warm_up.distil_weight: 0.25
diga.warm_up.reverse_weight: 0.25
diga.warm_up.augment.jitter_probability: 0.7
diga.warm_up.augment.grey_probability: 0.1
diga.self_training.reverse_weight: 0.25
