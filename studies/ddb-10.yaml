title: "DDB, Table 10: components by class"
benchmark: GTA5 to Cityscapes (the preset gta5-cityscapes)
by_class: true
set:
  - ++rounds.r1=pretrained
  - ++rounds.r2=r1/student
  - ++rounds.r3=r2/student
  - ckd.hard=true
  - ckd.soft_weight=0.1
  - ckd.adaptive=true
  - bridges.region.mask=cutmix
  - bridges.region.style=none
  - bridges.region.self_training=true
  - bridges.class.mask=classmix
  - bridges.class.style=none
  - bridges.class.self_training=true
  - dpdb.length=1.0
  - dpdb.distort_source=false
  - dpdb.weighting=batch
  - dpdb.flip_teacher=false
  - dpdb.masking.weight=0
  - dpdb.feature_distance=0
  - ckd.start=pretrained
  - ckd.length=1.0
  - ckd.lr_scale=1.0
  - ckd.label_once.enabled=false
rows:
  Source-only: {model: source_only, paper: 32.1}
  Pseudo-labelling: {model: r1/region, set: bridges.region.mask=none, paper: 33.8}
  Round 1, region path: {model: r1/region, paper: 56.5}
  Round 1, class path: {model: r1/class, paper: 58.2}
  Round 1, soft: {model: r1/student, set: [ckd.hard=false, ckd.adaptive=false], paper: 59.0}
  Round 1, soft and adaptive: {model: r1/student, set: ckd.hard=false, paper: 59.9}
  Round 1, hard: {model: r1/student, set: ckd.adaptive=false, paper: 61.1}
  Round 1, hard and adaptive: {model: r1/student, paper: 61.2}
  Round 2, region path: {model: r2/region, paper: 61.4}
  Round 2, class path: {model: r2/class, paper: 62.6}
  Round 2, hard and adaptive: {model: r2/student, paper: 62.7}
  Round 3, region path: {model: r3/region}
  Round 3, class path: {model: r3/class}
  Round 3, hard and adaptive: {model: r3/student, paper: 62.7}
