name: text
seed: 2
parameters: {}
data:
  reviews:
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
      files: [PROJECT_FOLDER/experiments/reviews.csv]
    validation: {share: 0.2}
    test: {share: 0.1}
pipeline:
  words:
    type: tokens
    inputs: text
    unit: words
    ngrams: [1]
    lowercase: true
    strip_accents: false
    punctuation: own
    stop_words: null
    min_count: 1
    max_vocabulary: null
    vocabulary: null
    start: false
    end: false
    max_length: null
    spell: null
  embedded: {type: embedding, inputs: words, size: 4, std: 1.0, vectors: null, dropout: 0.0}
  states: {type: rnn, inputs: embedded, size: 5, cell: lstm, layers: 1, bidirectional: false, dropout: 0.0, learn_initial: false}
  pooled: {type: pool, inputs: states, mode: last, heads: 1, hidden: null}
  target: {type: labels, inputs: mood, rename: null, classes: null, unknown: error, lookalikes: null}
  logits:
    type: mlp
    inputs: pooled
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
  f1:
    type: f1
    inputs: [logits, target]
    average: macro
    positive: null
  prediction: {type: decode, inputs: logits, join: false}
  predictions:
    type: export
    inputs: [mood, prediction, logits]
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
  scoring_batch_size: 64
  capture: true
  deterministic: false
  rank_timeout: 300.0
  optimizer:
    type: adam
    lr: 0.02
    betas: [0.9, 0.999]
    eps: 1.0e-08
    weight_decay: 0
    amsgrad: false
    maximize: false
    decoupled_weight_decay: false
  schedule: null
  trackers: []
