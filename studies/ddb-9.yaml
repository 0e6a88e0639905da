title: "DDB, Table 9: the student's augmentation"
benchmark: GTA5 to Cityscapes
set:
  - ++rounds.r1=pretrained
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
  - ckd.augment.jitter_probability=0.8
  - ckd.augment.blur_probability=0.5
rows:
  None:
    model: r1/student
    set: [ckd.augment.jitter_probability=0, ckd.augment.blur_probability=0]
    paper: 61.0
  Blur: {model: r1/student, set: ckd.augment.jitter_probability=0, paper: 61.2}
  Blur and jitter: {model: r1/student, paper: 61.5}
