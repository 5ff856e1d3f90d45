# The data is built in, because a sweep keeps a digest of its config, paths included.
seed: 6
data:
  digits: {train: builtin:digits, validation: 5%, test: 1%}
pipeline:
  pixels: {type: image, inputs: image, max_value: 16}
  flat: {type: flatten, inputs: pixels}
  target: {type: labels, inputs: digit}
  logits: {type: mlp, inputs: flat, size: target}
  loss: {type: cross_entropy, inputs: [logits, target]}
  accuracy: {type: accuracy, inputs: [logits, target]}
  prediction: {type: decode, inputs: logits}
  predictions: {type: export, inputs: [digit, prediction]}
training:
  steps: 8
  batch_size: 32
  validate_every: 4
  optimizer: {type: sgd, momentum: 0.9}
