name: two_tasks
seed: 3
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
  backbone:
    type: mlp
    inputs: features
    size: 4
    hidden: [6]
    activation: relu
    dropout: 0.0
    norm: none
  amount:
    type: numbers
    inputs: price
    standardize: true
    only: [flats]
  estimate:
    type: mlp
    inputs: backbone
    size: amount
    hidden: []
    activation: relu
    dropout: 0.0
    norm: none
    only: [flats]
  price_loss:
    type: mse
    inputs: [estimate, amount]
    loss_weight: learned
  target:
    type: labels
    inputs: sold
    rename: null
    classes: null
    unknown: error
    lookalikes: null
    only: [houses]
  logits:
    type: mlp
    inputs: backbone
    size: target
    hidden: []
    activation: relu
    dropout: 0.0
    norm: none
    only: [houses]
  sold_loss:
    type: cross_entropy
    inputs: [logits, target]
    class_weights: null
    smoothing: 0.0
    hardest: 1.0
    loss_weight: 0.5
  accuracy:
    type: accuracy
    inputs: [logits, target]
    top_k: 1
  predictions:
    type: export
    inputs: [estimate, logits]
    splits: null
    format: null
    filename: null
    separator: null
    header: true
    sep_line: false
    guard_formulas: true
training:
  batch_size: {flats: 6, houses: 4}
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
  epochs: 6
  steps: null
  accumulate: 2
  warmup: 3
  clip_norm: null
  clip_value: null
  validate_every: null
  best: {metric: null, mode: null}
  early_stopping: {metric: null, mode: null, patience: 3, min_delta: 10.0}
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
    type: adam
    lr: 0.01
    betas: [0.9, 0.999]
    eps: 1.0e-08
    weight_decay: 0
    amsgrad: false
    maximize: false
    decoupled_weight_decay: false
  schedule: {type: cosine, final: 0.0, every: step}
  trackers: []
