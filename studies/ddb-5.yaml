title: "DDB, Table 5: components"
benchmark: GTA5 to Cityscapes
set:
  - ++rounds.r1=pretrained
  - ++rounds.r2=r1/student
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
  - ckd.hard=true
  - ckd.soft_weight=0.1
  - ckd.adaptive=true
rows:
  Source-only: {model: source_only, paper: 32.1}
  Round 1, region path: {model: r1/region, paper: 56.5}
  Round 1, class path: {model: r1/class, paper: 58.2}
  Round 1, soft: {model: r1/student, set: [ckd.hard=false, ckd.adaptive=false], paper: 59.0}
  Round 1, soft and adaptive: {model: r1/student, set: ckd.hard=false, paper: 59.9}
  Round 1, hard: {model: r1/student, set: ckd.adaptive=false, paper: 61.1}
  Round 1, hard and adaptive: {model: r1/student, paper: 61.2}
  Round 2, region path: {model: r2/region, paper: 61.4}
  Round 2, class path: {model: r2/class, paper: 62.6}
  Round 2, hard and adaptive: {model: r2/student, paper: 62.7}
