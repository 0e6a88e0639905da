title: "DDB, Table 1c: combined bridges"
benchmark: GTA5 to Cityscapes
note: Where translator.network.gain_only is true, the CycleGAN only scales each pixel.
set:
  - ++rounds.r1=pretrained
  - bridges.region.restyle=source
  - translator.weights.edge=0
  - bridges.region.mask=cutmix
  - bridges.region.style=none
  - bridges.region.self_training=true
  - dpdb.length=1.0
  - dpdb.distort_source=false
  - dpdb.weighting=batch
  - dpdb.flip_teacher=false
  - dpdb.masking.weight=0
  - dpdb.feature_distance=0
rows:
  Pseudo-labelling: {model: r1/region, set: bridges.region.mask=none, paper: 30.7}
  CutMix and CycleGAN:
    model: r1/region
    set: [bridges.region.mask=cutmix, bridges.region.style=cyclegan]
    paper: 47.6
  ClassMix and CycleGAN:
    model: r1/region
    set: [bridges.region.mask=classmix, bridges.region.style=cyclegan]
    paper: 53.9
  CutMix and FDA:
    model: r1/region
    set: [bridges.region.mask=cutmix, bridges.region.style=fda]
    paper: 46.8
  ClassMix and FDA:
    model: r1/region
    set: [bridges.region.mask=classmix, bridges.region.style=fda]
    paper: 50.6
  CowMix or CutMix: {model: r1/region, set: "bridges.region.mask=[cowmix,cutmix]", paper: 51.7}
  FMix or CutMix: {model: r1/region, set: "bridges.region.mask=[fmix,cutmix]", paper: 50.6}
  FMix or ClassMix: {model: r1/region, set: "bridges.region.mask=[fmix,classmix]", paper: 54.5}
  CutMix or ClassMix: {model: r1/region, set: "bridges.region.mask=[cutmix,classmix]", paper: 55.2}
