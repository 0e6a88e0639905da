title: "DDB, Table 11: components by class, with two sources"
benchmark: GTA5 and Synscapes to Cityscapes (the preset gta5-synscapes-cityscapes)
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
  Source-only: {model: source_only, paper: 50.9}
  Pseudo-labelling: {model: r1/region, set: bridges.region.mask=none, paper: 42.4}
  Round 1, region path: {model: r1/region}
  Round 1, class path: {model: r1/class}
  Round 1, soft: {model: r1/student, set: [ckd.hard=false, ckd.adaptive=false]}
  Round 1, soft and adaptive: {model: r1/student, set: ckd.hard=false}
  Round 1, hard: {model: r1/student, set: ckd.adaptive=false}
  Round 1, hard and adaptive: {model: r1/student, paper: 68.6}
  Round 2, region path: {model: r2/region}
  Round 2, class path: {model: r2/class}
  Round 2, hard and adaptive: {model: r2/student, paper: 69.0}
  Round 3, region path: {model: r3/region}
  Round 3, class path: {model: r3/class}
  Round 3, hard and adaptive: {model: r3/student, paper: 68.8}
