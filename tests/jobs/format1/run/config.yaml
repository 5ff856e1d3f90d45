name: digits
seed: 1
parameters: {}
data:
  digits:
    format: npz
    arrays: null
    missing: []
    decimal: null
    train:
      files: ['builtin:digits']
    validation: {share: 0.1}
    test: {share: 0.2}
pipeline:
  pixels: {type: image, inputs: image, shape: null, channels: null, resize: stretch, centre: 1.0, normalize: false, mean: null,
    std: null, max_value: 16.0, template: null, folder: null}
  flat: {type: flatten, inputs: pixels}
  target: {type: labels, inputs: digit, rename: null, classes: null, unknown: error, lookalikes: null}
  logits:
    type: mlp
    inputs: flat
    size: target
    hidden: [4]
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
  batch_size: 128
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
  log_every: 3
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
    lr: 0.05
    betas: [0.9, 0.999]
    eps: 1.0e-08
    weight_decay: 0
    amsgrad: false
    maximize: false
    decoupled_weight_decay: false
  schedule: {type: cosine, final: 0.0, every: step}
  trackers: []
