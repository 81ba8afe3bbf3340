# The study's tasks, and its tables of methods. docs/study.md explains them, and shows the results.
# A method is a pre-training recipe, or null for one backbone. In `sources`, {} is the method's
# backbone. Of a split in `every`, each folder gives only every n-th file.
tasks:
  pose, pooled: {command: linear-eval, data: lspet, options: {stages: last, grid: 1}}
  pose, default readout: {command: linear-eval, data: lspet}
  pose, 30 labelled: {command: few-shot, data: lspet}
  flowers: &flowers {command: linear-eval, data: flowers17, options: {stages: last, grid: 1}}
  flowers, 1 labelled in each class:
    {command: few-shot, data: flowers17, options: {ways: 17, shots: 1, episodes: 400}}
  flowers, 10 labelled in each class: &ten {<<: *flowers, every: {train: 7, val: 5}}
  flowers, hue turned: {<<: *ten, shift: colour}
  flowers, blurred: {<<: *ten, shift: blur}
  flowers, shrunk: {<<: *ten, shift: scale}
  dubai: &dubai {command: train-seg, data: dubai, sources: ["{}@0.8"], flags: {preset: fast}}
  dubai, 5 labelled: {<<: *dubai, every: {train: 12, val: 9}}
  chase: {<<: *dubai, data: chase, sources: ["{}@0.4"]}
  cracks: {<<: *dubai, data: cracks, sources: ["{}@0.9"]}
  # The sources are those that the default preset chooses on a CPU, with {} for its DINOv2.
  dubai, default segmenter: &whole
    command: train-seg
    data: dubai
    sources: ["{}@1.2", vit_small_patch14_dinov2.lvd142m@0.8, convnext_tiny.fb_in1k]
    flags: {preset: default}
    options: {model.backbone.detail: resnet18.a1_in1k, model.backbone.context: true}
  chase, default segmenter: &thin
    <<: *whole
    data: chase
    sources: ["{}@0.4", convnext_tiny.fb_in1k]
    options: {model.backbone.detail: resnet18.a1_in1k}
  cracks, default segmenter: {<<: *thin, data: cracks, sources: ["{}", convnext_tiny.fb_in1k]}
  CamVid, linear probe: &camvid
    command: train-seg
    config: camvid_qd_published.py
    data: camvid
    every: {train: 2, val: 2}
    options: {train_cfg.max_locations: 50000}
  CamVid, linear head on three stages: {<<: *camvid, config: camvid_qd.py}
  BCCD: {command: train-det, config: bccd_qd.yaml, data: bccd, seeds: [0]}

# The default recipe is spelled out, so that no result follows a changed default.
recipes:
  - &default
    {data: imagenet-mini, members: 3, steps: 180, batch_size: 16, size: 112, lr: 0.012, rank: 32,
     phenotype: pooled, transforms: [hue, flip, grey, vflip, crop], diversity_weight: 50,
     roles: [[colour], [detail, crop], [flip, vflip], []], spread: 0.35, pull_back: 0.2,
     map_weight: 8, feature_weight: 4, logit_weight: 1, closeness: [], report_images: 16}
  - &undirected {<<: *default, diversity: none, pull_back: 0}
  - &plain {<<: *undirected, updates: plain, rank: 0, lr: 0.003}
  - &moco {<<: *undirected, objective: moco, moco_queue: 1024, map_weight: 1, feature_weight: 0.5, logit_weight: 0}
  - &dense {config: dense.yaml, data: imagenet-mini, report_images: 32}

tables:
  trials:
    backbone: &dinov2 vit_small_patch14_dinov2.lvd142m
    split: val
    seeds: [0]
    tasks: ["pose, pooled", dubai]
    methods:
      one backbone: null
      QD: *default
      multihead, 0.001: {<<: *plain, lr: 0.001}
      multihead, 0.003: *plain
      multihead, 0.009: {<<: *plain, lr: 0.009}
      multihead, MoCo: *moco
  dinov2:
    backbone: *dinov2
    split: test
    seeds: [0, 1, 2]
    tasks:
      - pose, pooled
      - pose, default readout
      - pose, 30 labelled
      - flowers, 10 labelled in each class
      - flowers, 1 labelled in each class
      - flowers, hue turned
      - flowers, blurred
      - flowers, shrunk
      - dubai
      - dubai, 5 labelled
      - chase
      - cracks
    methods: {one backbone: null, multihead: *plain, QD: *default}
  default-segmenter:
    backbone: *dinov2
    split: test
    seeds: [0]
    tasks: ["dubai, default segmenter", "chase, default segmenter", "cracks, default segmenter"]
    methods: {the default: null, QD: *default}
  resnet:
    backbone: resnet18.a1_in1k
    split: test
    seeds: [0, 1, 2]
    tasks: ["CamVid, linear probe", "CamVid, linear head on three stages", BCCD, flowers, "pose, pooled"]
    methods:
      one backbone: null
      multihead:
        <<: *dense
        diversity: none
        map_weight: 0
        pull_back: 0
        updates: plain
        lr: 0.004
        dilations: []
        closeness: []
      QD: *dense
