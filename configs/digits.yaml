# Handwritten digits of 8 x 8 pixels. The data is built in: E. Alpaydin and C. Kaynak,
# "Optical Recognition of Handwritten Digits", UCI Machine Learning Repository, CC BY 4.0.
seed: 1

data:
  digits:
    train: builtin:digits  # columns: image, digit
    validation: 10%
    test: 20%

pipeline:
  pixels: {type: image, inputs: image, max_value: 16}
  flat: {type: flatten, inputs: pixels}
  target: {type: labels, inputs: digit}
  logits: {type: mlp, inputs: flat, hidden: [128], dropout: 0.1, size: target}
  loss: {type: cross_entropy, inputs: [logits, target]}
  accuracy: {type: accuracy, inputs: [logits, target]}
  prediction: {type: decode, inputs: logits}
  predictions: {type: export, inputs: [digit, prediction]}

training:
  epochs: 20
  batch_size: 32
  optimizer: {type: adam, lr: 5e-3}
  schedule: cosine
