title: "DDB, Table 1b: masks"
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
rows:
  Pseudo-labelling: {model: r1/region, set: bridges.region.mask=none, paper: 30.7}
  Mixup: {model: r1/region, set: bridges.region.mask=mixup, paper: 31.6}
  CowMix: {model: r1/region, set: bridges.region.mask=cowmix, paper: 50.7}
  FMix: {model: r1/region, set: bridges.region.mask=fmix, paper: 50.0}
  CutMix: {model: r1/region, paper: 54.9}
  ClassMix: {model: r1/class, paper: 54.3}
