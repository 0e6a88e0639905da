title: "DiGA, Table 3: the reverse path's weight"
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
  Weight 0: {model: diga/warm_up, set: diga.warm_up.reverse_weight=0, paper: 49.3}
  Weight 0.25: {model: diga/warm_up, set: diga.warm_up.reverse_weight=0.25, paper: 50.9}
  Weight 0.5: {model: diga/warm_up, set: diga.warm_up.reverse_weight=0.5, paper: 51.1}
  Weight 0.75: {model: diga/warm_up, set: diga.warm_up.reverse_weight=0.75, paper: 50.8}
  Weight 1.0: {model: diga/warm_up, set: diga.warm_up.reverse_weight=1.0, paper: 50.8}
