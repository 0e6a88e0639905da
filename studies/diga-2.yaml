title: "DiGA, Table 2: the distillation's weight"
benchmark: GTA5 to Cityscapes
set:
  - diga.enabled=true
  - diga.mode=adaptation
  - diga.shared.style=cyclegan
  - diga.shared.mix_mask=class
  - diga.warm_up.second_view_loss=distil
  - diga.warm_up.adversarial_weight=0
  - diga.warm_up.reverse_teacher_view=augmented
  - diga.centroids.images=crdomix_and_target
  - diga.self_training.refresh=half_time
rows:
  Warm-up, 0.25: {model: diga/warm_up, set: diga.warm_up.distil_weight=0.25, paper: 50.8}
  Warm-up, 0.5: {model: diga/warm_up, set: diga.warm_up.distil_weight=0.5, paper: 51.1}
  Warm-up, 1.0: {model: diga/warm_up, set: diga.warm_up.distil_weight=1.0, paper: 50.4}
  Self-training, 0:
    model: diga/self_training
    set: diga.self_training.distil_weight=0
    paper: 62.1
  Self-training, 0.25:
    model: diga/self_training
    set: diga.self_training.distil_weight=0.25
    paper: 62.7
  Self-training, 0.5:
    model: diga/self_training
    set: diga.self_training.distil_weight=0.5
    paper: 62.4
