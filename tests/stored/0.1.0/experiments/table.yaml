# Numbers and categories with missing cells, and a regression target.
seed: 1
data:
  flats: {train: flats.csv, validation: 20%, test: 10%}
pipeline:
  features: {type: tabular, inputs: {numeric: [area, age], categorical: [district]}}
  target: {type: numbers, inputs: price}
  estimate: {type: mlp, inputs: features, hidden: [6], size: target}
  loss: {type: mse, inputs: [estimate, target]}
  mae: {type: mae, inputs: [estimate, target]}
  r2: {type: r2, inputs: [estimate, target]}
  predictions: {type: export, inputs: [price, estimate]}
training:
  epochs: 3
  batch_size: 16
  optimizer: {type: adamw, lr: 1e-2, weight_decay: 0.1}
  clip_norm: 1.0
