title: "DDB, Table 7: rounds"
benchmark: GTA5 to Cityscapes
set:
  - ++rounds.r1=pretrained
  - ++rounds.r2=r1/student
  - ++rounds.r3=r2/student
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
  - ckd.adaptive=true
rows:
  Source-only: {model: source_only, paper: 32.1}
  Round 1: {model: r1/student, paper: 61.2}
  Round 2: {model: r2/student, paper: 62.7}
  Round 3: {model: r3/student, paper: 62.7}
