title: "DDB, Table 6: ensembles of two teachers"
benchmark: GTA5 to Cityscapes
# Both rounds start afresh, which gives two independent runs of each path.
set:
  - ++rounds.r1=pretrained
  - ++rounds.r2=pretrained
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
  Class 1: {model: r1/class, paper: 55.5}
  Class 2: {model: r2/class, paper: 55.8}
  Region 1: {model: r1/region, paper: 55.0}
  Region 2: {model: r2/region, paper: 54.7}
  Class 1 and class 2: {model: [r1/class, r2/class], paper: 55.9}
  Region 1 and region 2: {model: [r1/region, r2/region], paper: 55.7}
  Class 1 and region 1: {model: [r1/class, r1/region], paper: 56.4}
  Class 1 and region 2: {model: [r1/class, r2/region], paper: 56.2}
  Class 2 and region 1: {model: [r2/class, r1/region], paper: 56.8}
  Class 2 and region 2: {model: [r2/class, r2/region], paper: 56.6}
