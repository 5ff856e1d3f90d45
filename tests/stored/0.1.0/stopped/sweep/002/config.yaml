name: sweep
seed: 6
parameters: {}
data:
  digits:
    format: npz
    arrays: null
    missing: []
    decimal: null
    train:
      files: ['builtin:digits']
    validation: {share: 0.05}
    test: {share: 0.01}
pipeline:
  pixels: {type: image, inputs: image, shape: null, channels: null, resize: stretch, centre: 1.0, normalize: false, mean: null,
    std: null, max_value: 16.0, template: null, folder: null}
  flat: {type: flatten, inputs: pixels}
  target: {type: labels, inputs: digit, rename: null, classes: null, unknown: error, lookalikes: null}
  logits:
    type: mlp
    inputs: flat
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
    inputs: [digit, prediction]
    splits: null
    format: null
    filename: null
    separator: null
    header: true
    sep_line: false
    guard_formulas: true
training:
  batch_size: 32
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
  epochs: null
  steps: 8
  accumulate: 1
  warmup: 0
  clip_norm: null
  clip_value: null
  validate_every: 4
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
  optimizer: {type: sgd, lr: 0.3, momentum: 0.9, dampening: 0, weight_decay: 0, nesterov: false, maximize: false}
  schedule: null
  trackers: []
