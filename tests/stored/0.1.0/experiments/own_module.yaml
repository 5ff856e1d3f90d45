# A user's module with a buffer, after a frozen component.
seed: 4
data:
  houses: {train: houses.csv, validation: 20%, test: 10%}
pipeline:
  features: {type: tabular, inputs: {numeric: [area, age], categorical: [district]}}
  projected: {type: mlp, inputs: features, size: 6, freeze: true}
  centred: {type: centring.Centre, inputs: projected, momentum: 0.2}
  target: {type: labels, inputs: sold}
  logits: {type: mlp, inputs: centred, size: target}
  loss: {type: cross_entropy, inputs: [logits, target]}
  accuracy: {type: accuracy, inputs: [logits, target]}
  prediction: {type: decode, inputs: logits}
  predictions: {type: export, inputs: [sold, prediction, logits]}
training:
  epochs: 3
  batch_size: 16
  optimizer: {type: rmsprop, lr: 1e-2}
  schedule: {type: StepLR, step_size: 1, gamma: 0.5}
