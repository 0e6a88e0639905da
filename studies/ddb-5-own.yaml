title: "DDB's components, on the project's own recipe"
note: Lengths, initial weights, weighting and loss weights are those of params.yaml.
set:
  - ++rounds.r2=r1/student
  - bridges.region.mask=cutmix
  - bridges.region.self_training=true
  - bridges.class.mask=classmix
  - bridges.class.self_training=true
  - ckd.hard=true
  - ckd.adaptive=true
rows:
  Source-only: {model: source_only}
  Round 1, no self-training: {model: r1/region, set: bridges.region.self_training=false}
  Round 1, no bridge: {model: r1/region, set: bridges.region.mask=none}
  Round 1, region path: {model: r1/region}
  Round 1, class path: {model: r1/class}
  Round 1, soft: {model: r1/student, set: [ckd.hard=false, ckd.adaptive=false]}
  Round 1, soft and adaptive: {model: r1/student, set: ckd.hard=false}
  Round 1, hard: {model: r1/student, set: ckd.adaptive=false}
  Round 1, hard and adaptive: {model: r1/student}
  Round 2, region path: {model: r2/region}
  Round 2, class path: {model: r2/class}
  Round 2, hard and adaptive: {model: r2/student}
