name: table
seed: 1
parameters: {}
data:
  flats:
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
      files: [PROJECT_FOLDER/experiments/flats.csv]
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
  target: {type: numbers, inputs: price, standardize: true}
  estimate:
    type: mlp
    inputs: features
    size: target
    hidden: [6]
    activation: relu
    dropout: 0.0
    norm: none
  loss:
    type: mse
    inputs: [estimate, target]
  mae:
    type: mae
    inputs: [estimate, target]
  r2:
    type: r2
    inputs: [estimate, target]
  predictions:
    type: export
    inputs: [price, estimate]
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
  clip_norm: 1.0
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
  optimizer:
    type: adamw
    lr: 0.01
    betas: [0.9, 0.999]
    eps: 1.0e-08
    weight_decay: 0.1
    amsgrad: false
    maximize: false
  schedule: null
  trackers: []
