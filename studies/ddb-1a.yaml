title: "DDB, Table 1a: styles"
benchmark: GTA5 to Cityscapes
note: Where translator.network.gain_only is true, the CycleGAN only scales each pixel.
set:
  - ++rounds.r1=pretrained
  - bridges.region.mask=none
  - translator.weights.edge=0
  - bridges.region.style=none
  - bridges.region.self_training=true
  - dpdb.length=1.0
  - dpdb.distort_source=false
  - dpdb.weighting=batch
  - dpdb.flip_teacher=false
  - dpdb.masking.weight=0
  - dpdb.feature_distance=0
rows:
  Source-only: {model: source_only, paper: 26.3}
  CycleGAN, source to target:
    model: r1/region
    set: [bridges.region.style=cyclegan, bridges.region.restyle=source, bridges.region.self_training=false]
    paper: 37.8
  Colour transfer, source to target:
    model: r1/region
    set: [bridges.region.style=reinhard, bridges.region.restyle=source, bridges.region.self_training=false]
    paper: 38.7
  FDA, source to target:
    model: r1/region
    set: [bridges.region.style=fda, bridges.region.restyle=source, bridges.region.self_training=false]
    paper: 41.3
  Pseudo-labelling: {model: r1/region, set: bridges.region.style=none, paper: 30.7}
  CycleGAN, target to source:
    model: r1/region
    set: [bridges.region.style=cyclegan, bridges.region.restyle=target]
    paper: 28.9
  Colour transfer, target to source:
    model: r1/region
    set: [bridges.region.style=reinhard, bridges.region.restyle=target]
    paper: 31.4
  FDA, target to source:
    model: r1/region
    set: [bridges.region.style=fda, bridges.region.restyle=target]
    paper: 42.6
