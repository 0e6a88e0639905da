title: "DiGA, sections E and B: refresh, reverse view and edge loss"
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
  Warm-up: {model: diga/warm_up, paper: 51.1}
  Warm-up, clean reverse view:
    model: diga/warm_up
    set: diga.warm_up.reverse_teacher_view=clean
    paper: 50.7
  Warm-up, no edge loss: {model: diga/warm_up, set: translator.weights.edge=0, paper: 50.9}
  Refresh never: {model: diga/self_training, set: diga.self_training.refresh=never, paper: 60.5}
  Refresh at every step:
    model: diga/self_training
    set: diga.self_training.refresh=every_step
    paper: 56.4
  Refresh at half-time:
    model: diga/self_training
    set: diga.self_training.refresh=half_time
    paper: 62.7
