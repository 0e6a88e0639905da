title: "DDB, Table 8: the moving average's momentum"
benchmark: GTA5 to Cityscapes
note: A momentum m acts only after 1 / (1 - m) steps, so in short runs the last rows are one.
set:
  - ++rounds.r1=pretrained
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
  Momentum 0.9: {model: r1/class, set: dpdb.ema_momentum=0.9, paper: 58.3}
  Momentum 0.99: {model: r1/class, set: dpdb.ema_momentum=0.99, paper: 58.5}
  Momentum 0.999: {model: r1/class, set: dpdb.ema_momentum=0.999, paper: 58.4}
  Momentum 0.9999: {model: r1/class, set: dpdb.ema_momentum=0.9999, paper: 54.2}
