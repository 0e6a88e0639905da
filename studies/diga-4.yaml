title: "DiGA, Table 4: variants"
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
  Warm-up, a box for CrDoMix: {model: diga/warm_up, set: diga.shared.mix_mask=box, paper: 50.7}
  Warm-up, labels on the second view:
    model: diga/warm_up
    set: diga.warm_up.second_view_loss=supervised
    paper: 45.8
  Self-training: {model: diga/self_training, paper: 62.7}
  Centroids from the source:
    model: diga/self_training
    set: diga.centroids.images=source
    paper: 60.4
  Centroids from CrDoMix:
    model: diga/self_training
    set: diga.centroids.images=crdomix
    paper: 61.3
  Centroids from the target:
    model: diga/self_training
    set: diga.centroids.images=target
    paper: 62.5
