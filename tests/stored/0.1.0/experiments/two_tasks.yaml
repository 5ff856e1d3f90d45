# Two data sets on one backbone. Early stopping ends the run, with a count that began before the checkpoint.
seed: 3
data:
  flats: {train: flats.csv, validation: 20%, test: 10%}
  houses: {train: houses.csv, validation: 20%, test: 10%}
pipeline:
  features: {type: tabular, inputs: {numeric: [area, age], categorical: [district]}}
  backbone: {type: mlp, inputs: features, hidden: [6], size: 4}
  amount: {type: numbers, inputs: price, only: flats}
  estimate: {type: mlp, inputs: backbone, size: amount, only: flats}
  price_loss: {type: mse, inputs: [estimate, amount], loss_weight: learned}
  target: {type: labels, inputs: sold, only: houses}
  logits: {type: mlp, inputs: backbone, size: target, only: houses}
  sold_loss: {type: cross_entropy, inputs: [logits, target], loss_weight: 0.5}
  accuracy: {type: accuracy, inputs: [logits, target]}
  predictions: {type: export, inputs: [estimate, logits]}
training:
  epochs: 6
  batch_size: {flats: 6, houses: 4}
  accumulate: 2
  optimizer: {type: adam, lr: 1e-2}
  schedule: cosine
  warmup: 3
  early_stopping: {patience: 3, min_delta: 10}
