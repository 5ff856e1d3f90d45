name: own_module
seed: 4
parameters: {}
data:
  houses:
    format: csv
    columns: null
    separator: null
    quote: null
    skip_rows: 0
    totals_row: null
    encoding: utf-8
    missing: []
    decimal: null
    train:
      files: [PROJECT_FOLDER/experiments/houses.csv]
    validation: {share: 0.2}
    test: {share: 0.1}
pipeline:
  features:
    type: tabular
    inputs:
      numeric: [area, age]
      categorical: [district]
    standardize: true
    max_categories: 1000
    lookalikes: null
    date_order: null
  projected:
    type: mlp
    inputs: features
    size: 6
    hidden: []
    activation: relu
    dropout: 0.0
    norm: none
    freeze: true
  centred: {type: centring.Centre, inputs: projected, momentum: 0.2}
  target: {type: labels, inputs: sold, rename: null, classes: null, unknown: error, lookalikes: null}
  logits:
    type: mlp
    inputs: centred
    size: target
    hidden: []
    activation: relu
    dropout: 0.0
    norm: none
  loss:
    type: cross_entropy
    inputs: [logits, target]
    class_weights: null
    smoothing: 0.0
    hardest: 1.0
  accuracy:
    type: accuracy
    inputs: [logits, target]
    top_k: 1
  prediction: {type: decode, inputs: logits, join: false}
  predictions:
    type: export
    inputs: [sold, prediction, logits]
    splits: null
    format: null
    filename: null
    separator: null
    header: true
    sep_line: false
    guard_formulas: true
training:
  batch_size: 16
  shuffle: true
  drop_last: false
  repeat: 1
  remainder: each_pass
  limit: null
  similar_lengths: false
  sample_by: null
  balance: null
  rows_per_class: null
  mix: {mode: together, weights: size, temperature: 1.0, epoch: longest}
  curriculum: null
  epochs: 3
  steps: null
  accumulate: 1
  warmup: 0
  clip_norm: null
  clip_value: null
  validate_every: null
  best: {metric: null, mode: null}
  early_stopping: null
  stop_at: {}
  finish_curriculum: true
  log_every: 1
  checkpoint_every: null
  checkpoint_seconds: 120.0
  keep: 0
  device: cpu
  precision: float32
  threads: 1
  scoring_batch_size: 8192
  capture: true
  deterministic: false
  rank_timeout: 300.0
  optimizer: {type: rmsprop, lr: 0.01, alpha: 0.99, eps: 1.0e-08, weight_decay: 0, momentum: 0, centered: false, maximize: false}
  schedule: {type: StepLR, step_size: 1, gamma: 0.5, every: epoch}
  trackers: []
