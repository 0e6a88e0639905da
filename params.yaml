# The demo: synthetic streets, from day to dusk, in about two minutes on a CPU.
#
# The keys to change first are at the top of the first sections:
#   sources, targets    the labeled datasets, and the datasets to adapt to
#   classes.rename      class names to merge or ignore
#   data.scale          the image size
#   sampling.crop       the size of a training crop
#   model.architecture  the decoder; model.encoder is the backbone
#   train.steps         the training time; then train.batch_size and train.seed
#   rounds              the number of teacher-student rounds
#   runtime.device      cpu or cuda; runtime.processes is the number of GPUs
# Edit this file and run `dvc repro`, or try a value with `dvc exp run -S train.steps=100`.
# Every key is required. The error for an invalid key or value lists what is allowed.
# `ddb check` validates the datasets, and `ddb --help` lists the other commands.

# Labeled datasets, each as `name: {path: /absolute/path, layout: auto}`.
sources:
  day:
    path: data/generated/day
    layout: folder
# Datasets to adapt to. Their labels, if any, are only for evaluation and the oracle.
targets:
  dusk:
    path: data/generated/dusk
    layout: folder
classes:
  rename: {}  # old name: new name. Equal new names merge; `ignore` excludes a class
data:
  # A dataset can override each of these keys.
  # The last rule that is set applies: the sides in pixels, a factor, or meters per pixel.
  scale: {short: 96, long: null, factor: null, gsd: null}
  bands: auto  # auto: all; rgb; or a list of numbers (from 1) and names, such as [red, green, 8]
  intensity_window: null  # [low, high] of the stored values, such as [-160, 240] in CT

model:
  architecture: fpn  # frozen, light, paper, diga, ocr, daformer, hrda, or one of smp's
  encoder: tu-resnet18.tv_in1k  # tu-NAME is timm's NAME
  pretrained: true
  options:  # keyword arguments of the architecture; replace them when it changes
    encoder_depth: 4
    decoder_pyramid_channels: 32
    decoder_segmentation_channels: 32
    decoder_dropout: 0.1
  test_zooms: [1.0]  # scale factors of multi-scale inference

train:
  steps: 60  # of each training stage
  batch_size: 4  # crops per domain, summed over all processes
  seed: 0
  accumulation: 1  # micro-batches per optimizer step; batch norm sees one at a time
  freeze_statistics: false  # whether the pretrained encoder's batch norm statistics are frozen
  optimiser: adamw  # adamw or sgd
  encoder_lr: 0.0003
  layer_decay: 1.0  # layer-wise learning rate decay in the encoder
  head_lr: 0.003
  weight_decay: 0.01
  decay_encoder_norms: true  # false: no weight decay on the encoder's normalization layers
  warmup_share: 0.0375  # fraction of the steps
  decay_power: 1.0  # of the polynomial learning rate schedule

loss:  # on true labels, in source-only, DDB, DiGA and the oracle
  class_weight_power: 0.0  # a class is weighted by its frequency ** -power
  iou_weight: 0.0  # of a soft IoU term, added to the cross-entropy
  dice_weight: 0.0  # of a soft Dice term

# With model.architecture: frozen, DDB can train on crops that are encoded only once.
features:
  enabled: false
  patches: 16  # a sample is a square of this many patches a side, from one encoded crop
  source: {crops: 256, seed: 0}  # the time and disk space of encoding are linear in the crops
  target: {crops: 128, seed: 0}

# Each round trains two teachers and distills them into a student. The value initializes the
# teachers: pretrained, large, source_only, or an earlier student such as r1/student.
rounds:
  r1: pretrained
  r2: r1/student

sampling:
  crop: 64  # in pixels; a multiple of the network's stride, usually 32
  crop_width: null  # null: square crops
  zoom: {source: [1.0], target: [1.0], jitter: 0.0}  # scale augmentation
  max_class_share: 0.75  # resample a labeled crop if one class covers this fraction; 1 disables
  rare_classes:  # rare class sampling
    enabled: true
    temperature: 0.5
    min_image_share: 0.0015
    min_crop_share: 0.006
  equal_sources: true  # true: sample all sources equally often; false: by their size
  target_margins: {top: 0.0, bottom: 0.0, sides: 0.0}  # image fractions without pseudo-labels

# Changing these retrains nothing.
runtime:
  device: auto  # auto, cpu, cuda or cuda:N
  processes: 1  # per node, one for each GPU
  precision: auto  # auto, bf16, fp16 or fp32
  compile: auto  # torch.compile
  recompute: false  # activation checkpointing: less memory, more time
  other_machines: []  # for each further node, a command that opens a shell on it: `ssh gpu2`
  address: null  # of this node, if the others cannot resolve its hostname
  workers: 4  # data loader processes per GPU
  log_points: 20  # per MLflow curve
  checkpoint_minutes: 0.5

# ---- Advanced: the methods' hyperparameters and the optional stages ----

# The teachers: Dual-Path Domain Bridging (DPDB). One teacher is trained on region-level mixes of
# source and target images, the other on class-level mixes.
bridges:
  region:
    mask: cutmix  # cutmix, classmix, cowmix, fmix, mixup, none, or a list to sample from
    source_share: null  # the source's fraction of a mix; null: the mask's default
    style: none  # style transfer: none, fda, reinhard or cyclegan
    restyle: source  # the domain that it is applied to: source or target
    fda_beta: 0.01
    self_training: true  # true: also train on target pseudo-labels; false: on the source only
  class:
    mask: classmix
    source_share: null
    style: none
    restyle: source
    fda_beta: 0.01
    self_training: true
dpdb:
  length: 1.0  # times train.steps
  distort_source: false  # photometric distortion of source crops
  ema_momentum: 0.9  # of the EMA teacher, which predicts the pseudo-labels
  confidence_threshold: 0.9  # pseudo-labels are weighted by the fraction of pixels above it
  later_lr_scale: 0.5  # learning rate factor of teachers that start from a trained model
  augment: {jitter_probability: 0.8, jitter_strength: 0.2, blur_probability: 0.5}
  weighting: batch  # pseudo-label weights per batch or per class
  flip_teacher: false  # horizontal flip augmentation for the EMA teacher
  masking: {weight: 0.0, share: 0.7, block: 16}  # masked image consistency
  feature_distance: 0.0  # loss weight of the distance to the pretrained encoder's features
  feature_classes: []  # class names; if any, DAFormer's distance on their source cells only
  target_statistics: false  # true: finish with the target's batch norm statistics

# The student: Cross-path Knowledge Distillation (CKD) from both teachers.
ckd:
  start: class  # initial weights: pretrained, or the teacher region or class
  length: 0.5  # times train.steps
  lr_scale: 1.0
  label_once:  # offline distillation: pseudo-label each whole image before training
    enabled: false
    zooms: [1.0]  # scale factors of test-time augmentation
    balance: 0.3  # maximum exponent of the logit adjustment by the source's class prior
    dropped_share: 0.4  # fraction of each class's pixels to ignore, the least confident first
    sure: 0.75  # confidence from which no pixel is ignored
    source_weight: 1.0  # loss weight of unmixed source crops
  hard: true  # true: hard pseudo-labels; false: the teachers' probabilities as soft targets
  adaptive: true  # true: weight the teachers by prototype distance; false: average them
  soft_weight: 1.0  # loss weight of soft targets. DDB's authors use 0.1
  soft_temperature: 1.0
  distort_source: true
  augment: {jitter_probability: 0.8, jitter_strength: 0.2, blur_probability: 0.5}
prototypes:
  min_pixels: 10  # of a class, for an image to count toward its prototype

# The network of the teachers in a round that starts from `large`.
large:
  model:
    architecture: light
    encoder: tu-vit_small_patch14_dinov2.lvd142m
    pretrained: true
    options: {window: 64, patch_size: 8, decoder_channels: 64}
    test_zooms: [1.0]
  rates: {encoder_lr: 7e-05, layer_decay: 0.8, head_lr: 0.002}
weights: {}  # `model: PATH` loads the encoder from a file instead of downloading it
# With `initial: MODEL` in weights, which `ddb update` sets, training starts from that model
# directory instead of the pretrained encoder, and is shorter. It cannot be below outputs/.
update:
  length: 0.25  # times train.steps and the crops in features
  lr_scale: 0.5

# The CycleGAN. It is trained only if DiGA or a bridge uses it.
translator:
  length: 0.7  # times train.steps
  batch_size: 2
  lr: 0.0005
  network: {width: 8, blocks: 1, gain_only: true}
  weights: {adversarial: 0.5, cycle: 5.0, edge: 0.5, identity: 0.0, perceptual: 0.0}

# DiGA (Distil to Generalize and then Adapt), an alternative or preceding method.
diga:
  enabled: false
  mode: adaptation  # adaptation, generalisation or semi_supervised
  shared:
    style: cyclegan  # of cross-domain mixture augmentation (CrDoMix); none disables it
    mix_mask: class
    ema_momentum: 0.99
    teacher_dropout: true
    hard_examples: {enabled: false, threshold: 0.7, min_share: 0.055}
  warm_up:
    length: 1.0
    lr_scale: 1.0
    batch_size: null
    second_view_loss: distil
    distil_weight: 0.5
    reverse_weight: 0.5
    reverse_teacher_view: augmented
    adversarial_weight: 0.0
    target_statistics: true
    augment:
      blend: 0.4
      jitter_probability: 0.5
      grey_probability: 0.3
      blur_probability: 0.8
      smooth_probability: 0.3
  centroids: {images: crdomix_and_target, min_cells: 5}
  self_training:
    length: 1.0
    lr_scale: 0.5
    batch_size: null
    second_view_loss: distil
    distil_weight: 0.25
    reverse_weight: 0.5
    reverse_teacher_view: augmented
    centroid_momentum: 0.995
    refresh: half_time
    augment:
      blend: 0.3
      jitter_probability: 0.5
      grey_probability: 0.3
      blur_probability: 0.8
      smooth_probability: 0.3
  distillation:
    enabled: false
    length: 1.0
    lr_scale: 0.2
    batch_size: null
    encoder_lr: null  # null: the value in `train`
    head_lr: null
    weight_decay: null
    confidence_threshold: 0.95
    soft_weight: 1.0
    augment: {jitter_probability: 0.8, jitter_strength: 0.2, blur_probability: 0.5}
    model:
      architecture: dpt
      encoder: tu-vit_small_patch14_dinov2.lvd142m
      pretrained: true
      options:
        patch_size: 16  # DPT cannot rescale a grid of 14-pixel patches
        img_size: 512
        decoder_intermediate_channels: [32, 64, 128, 256]
        decoder_fusion_channels: 64
      test_zooms: [1.0]

# The class teacher alone, from the pretrained encoder: the self-training of DAFormer and HRDA.
self_training:
  enabled: false

oracle:
  enabled: false  # true: also train on the targets' labels, as an upper bound

final:
  choose: infomax  # without labels, by estimate (of target mIoU) or infomax; last: the last trained
  holdout_share: 0.0  # of each source, held out from training to estimate target mIoU; 0: none

# Distills outputs/final into outputs/edge, a small network for edge devices.
edge:
  enabled: false
  model:
    architecture: fpn
    encoder: tu-resnet18.tv_in1k
    pretrained: true
    options: {decoder_pyramid_channels: 64, decoder_segmentation_channels: 64}
    test_zooms: [1.0]
  rates: {encoder_lr: 0.0001, layer_decay: 1.0, head_lr: 0.002}
  length: 1.0  # times train.steps
  batch_size: 4
  scale_factor: 0.5  # its input's sides, relative to the final model's
  crop: 128  # in pixels, at that scale
  max_images: 128  # target images that the final model pseudo-labels

report:
  means_without: {}  # further mIoU values, each as `name: [classes to exclude]`
scores: {}  # further evaluations, each as `name: [one model, or two as an ensemble]`

# Synthetic datasets, written to data/generated/.
generate:
  day:
    look: day
    train: 200
    val: 0
    seed: 1
  dusk:
    look: dusk
    train: 100
    val: 40
    seed: 2
