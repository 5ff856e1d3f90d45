# One backbone and two heads, for the digits 0 to 4 and 5 to 9. Each head learns from its own digits.
# To predict, a gate picks the head for each image, and `join` puts their answers together.
# The data is built in: see digits.yaml for its source.
seed: 1

data:
  digits:
    train: builtin:digits  # columns: image, digit
    validation: 10%
    test: 20%

pipeline:
  pixels: {type: image, inputs: image, max_value: 16}
  flat: {type: flatten, inputs: pixels}
  backbone: {type: mlp, inputs: flat, size: 128}
  features: {type: activation, inputs: backbone, function: relu}

  # Masks from a column.
  is_low: {type: mask, inputs: digit, below: 5}
  is_high: {type: mask, inputs: digit, at_least: 5}
  low: {type: labels, inputs: digit, when: is_low}
  high: {type: labels, inputs: digit, when: is_high}
  low_head: {type: mlp, inputs: features, size: low, when: is_low}
  high_head: {type: mlp, inputs: features, size: high, when: is_high}
  low_loss: {type: cross_entropy, inputs: [low_head, low]}
  high_loss: {type: cross_entropy, inputs: [high_head, high]}

  half:
    type: labels
    inputs: digit
    rename: {0: low, 1: low, 2: low, 3: low, 4: low, 5: high, 6: high, 7: high, 8: high, 9: high}
  gate: {type: mlp, inputs: features, hidden: [32], size: half}
  gate_loss: {type: cross_entropy, inputs: [gate, half]}

  # Masks from a prediction, so the answer never depends on the label.
  seems_low: {type: mask, inputs: gate, values: low}
  seems_high: {type: mask, inputs: gate, values: high}
  low_answer: {like: low_head, inputs: features, when: seems_low}
  high_answer: {like: high_head, inputs: features, when: seems_high}
  prediction: {type: join, inputs: [low_answer, high_answer]}

  target: {type: labels, inputs: digit}
  accuracy: {type: accuracy, inputs: [prediction, target]}
  predictions: {type: export, inputs: [digit, prediction]}

training:
  epochs: 20
  batch_size: 32
  optimizer: {type: adam, lr: 5e-3}
  schedule: cosine
