# The study's rows and columns. docs/study.md explains them, and shows the results.
# A row with no `recipe` is one backbone. A key that names a command has options for it.
backbone: resnet18.a1_in1k

# Every recipe has this budget. The rest is spelled out so that no row follows a changed default.
budget:
  {data: imagenet-mini, members: 3, steps: 150, batch_size: 16, size: 128, precision: mixed,
   report_pictures: 32, check_pictures: false, objective: distill, diversity: targets,
   phenotype: pooled, transforms: [crop, flip, jitter, grey, blur], map_weight: 8, logit_weight: 1,
   diversity_weight: 50, spread: 0.27, rate: 0.005, pull_back: 0.25, dilations: [], closeness: []}

columns:
  camvid-published:
    {command: train-seg, config: camvid_qd_published.py, data: camvid, options: {train_cfg.max_cells: 50000}}
  camvid-default:
    {command: train-seg, config: camvid_qd.py, data: camvid, options: {train_cfg.max_cells: 50000}}
  bccd: {command: train-det, config: bccd_qd.yaml, data: bccd, seeds: [0]}
  flowers: {command: linear-eval, data: flowers17, options: {stages: last, grid: 1}}
  leeds: {command: linear-eval, data: lspet, options: {stages: last, grid: 1}}
  few-shot: {command: few-shot, data: flowers17, options: {ways: 5, shots: 1}}

trials:
  split: val
  seeds: [0]
  every: {camvid: {train: 4, val: 3}}
  columns: [camvid-published, camvid-default, leeds]
  rows:
    one backbone: {}
    dilated copies:
      recipe: {steps: 1, rate: 1.0e-9, nudge: 0}
      train-seg: {model.backbone.dilations: [0.5, 2, 3]}
      columns: [camvid-published, camvid-default]
    pooled: {recipe: {}}
    pooled, weak: {recipe: &weak {map_weight: 1, logit_weight: 0.3, pull_back: 0}}
    dense, weak, context:
      recipe: {<<: *weak, phenotype: dense, transforms: [crop, context, jitter, scale]}
    pooled, weak, position:
      recipe:
        <<: *weak
        transforms: [shift, flip, vflip, rotation]
        targets: [{shift: 0}, {vflip: 0, rotation: 0}, {flip: 0, shift: 0}]
    dilated copies, from stage 3:
      recipe: {steps: 1, rate: 1.0e-9, nudge: 0, branch_stage: 3}
      train-seg: {model.backbone.dilations: [0.5, 2, 3]}
      columns: [camvid-published, camvid-default]
    dense, context, dilated:
      recipe: {phenotype: dense, transforms: [crop, context, jitter, scale]}
      train-seg: {model.backbone.dilations: [3, 0.5, 2]}
    multihead:
      recipe: &multihead {objective: supervised, diversity: none, map_weight: 0, logit_weight: 0}
    dense, context, dilated, one weak:
      recipe: &best
        phenotype: dense
        transforms: [crop, context, jitter, scale]
        dilations: [3, 0.5, 2]
        closeness: [1, 0.125, 1]
    multihead, a tenth of the learning rate: {recipe: {<<: *multihead, rate: 0.0005}}
    dense, context, dilated, one weak, distilled:
      recipe: *best
      distill: {steps: 400, rate: 0.004}
      columns: [camvid-default]
    the best 3 of 5 dilated copies:
      recipe: {steps: 1, rate: 1.0e-9, nudge: 0, members: 4, dilations: [0.5, 2, 3, 4]}
      keep: 3
      columns: [camvid-default]
    dense, context, dilated, one weak, own images:
      recipe: {<<: *best, data: own}
      columns: [camvid-published, camvid-default]
    multihead, by distillation:
      recipe: &drifting {diversity: none, map_weight: 0, pull_back: 0, updates: plain, rate: 0.004}
    multihead, plain updates:
      recipe: &labelled {<<: *multihead, pull_back: 0, updates: plain, rate: 0.004}
    multihead, by distillation, dilated:
      recipe: *drifting
      train-seg: {model.backbone.dilations: [3, 0.5, 2]}
      columns: [camvid-published, camvid-default]
    dense, context, dilated, plain updates:
      recipe:
        <<: *drifting
        diversity: targets
        diversity_weight: 15
        phenotype: dense
        transforms: [crop, context, jitter, scale]
        dilations: [3, 0.5, 2]
      columns: [camvid-published, camvid-default]

final:
  split: test
  seeds: [0, 1, 2]
  every: {camvid: {train: 2, val: 2}}
  columns: [camvid-published, camvid-default, bccd, flowers, leeds, few-shot]
  rows:
    one backbone: {}
    MeTTA: {linear-eval: {views: 10}, few-shot: {views: 10}, columns: [flowers, leeds, few-shot]}
    multihead: {recipe: *drifting}
    diverse ensemble:
      recipe: {<<: *labelled, diversity: predictions, diversity_weight: 0.5, temperature: 6}
      columns: &cheap [camvid-published, camvid-default, flowers, leeds, few-shot]
    published QD loss:
      recipe: {<<: *labelled, diversity: pairwise, diversity_weight: 0.2, logit_weight: 0.1, temperature: 6}
      columns: *cheap
    QD4V: {recipe: *best}

ablations:
  split: test
  seeds: [0]
  every: {camvid: {train: 2, val: 2}}
  columns: [camvid-default, leeds]
  rows:
    3 members: {recipe: *best}
    1 member: {recipe: {<<: *best, members: 1, closeness: [1]}}
    5 members: {recipe: {<<: *best, members: 5}}
    6 members: {recipe: {<<: *best, members: 6}}
    dilated copies: {recipe: {steps: 1, rate: 1.0e-9, nudge: 0, dilations: [3, 0.5, 2]}}
    concatenated features:
      recipe: *best
      train-seg: {model.fusion.method: concatenated_features}
      linear-eval: {fusion: concatenated_features}
    averaged features:
      recipe: *best
      train-seg: {model.fusion.method: averaged_features}
      linear-eval: {fusion: averaged_features}
    the task's own images: {recipe: {<<: *best, data: own}}
    ResNet-50: {backbone: resnet50.a1_in1k, recipe: *best}
    distilled: {recipe: *best, distill: {steps: 600, rate: 0.004}, columns: [camvid-default]}
