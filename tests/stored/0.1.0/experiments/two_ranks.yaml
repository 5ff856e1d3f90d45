# Batch norm, whose statistics differ between the ranks in the middle of an epoch.
seed: 5
data:
  houses: {train: houses.csv, validation: 20%, test: 10%}
pipeline:
  features: {type: tabular, inputs: {numeric: [area, age], categorical: [district]}}
  target: {type: labels, inputs: sold}
  logits: {type: mlp, inputs: features, hidden: [6], norm: batch, size: target}
  loss: {type: cross_entropy, inputs: [logits, target]}
  accuracy: {type: accuracy, inputs: [logits, target]}
  prediction: {type: decode, inputs: logits}
  predictions: {type: export, inputs: [sold, prediction, logits]}
training:
  epochs: 3
  batch_size: 20
  # Adam would blow up the rounding errors that are the whole gradient of a bias before batch norm.
  optimizer: {type: sgd, lr: 5e-2, momentum: 0.9}
