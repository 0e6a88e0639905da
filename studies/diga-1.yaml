title: "DiGA, Table 1: warm-ups"
benchmark: GTA5 to Cityscapes
set:
  - diga.enabled=true
  - diga.mode=adaptation
  - diga.shared.style=cyclegan
  - diga.shared.mix_mask=class
  - diga.warm_up.second_view_loss=distil
  - diga.warm_up.adversarial_weight=0
  - diga.warm_up.reverse_teacher_view=augmented
rows:
  Adversarial:
    model: diga/warm_up
    set: [diga.warm_up.adversarial_weight=0.001, diga.warm_up.second_view_loss=none, diga.shared.style=none]
    paper: 45.2
  Distillation: {model: diga/warm_up, set: diga.shared.style=none, paper: 48.9}
  Adversarial and CrDoMix:
    model: diga/warm_up
    set: [diga.warm_up.adversarial_weight=0.001, diga.warm_up.second_view_loss=supervised]
    paper: 47.3
  Distillation and CrDoMix: {model: diga/warm_up, paper: 51.1}
  All three: {model: diga/warm_up, set: diga.warm_up.adversarial_weight=0.001, paper: 51.3}
