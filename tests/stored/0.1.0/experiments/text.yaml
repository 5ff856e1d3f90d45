# Texts of several lengths through an LSTM.
seed: 2
data:
  reviews: {train: reviews.csv, validation: 20%, test: 10%}
pipeline:
  words: {type: tokens, inputs: text, lowercase: true}
  embedded: {type: embedding, inputs: words, size: 4, std: 1.0}
  states: {type: rnn, inputs: embedded, cell: lstm, size: 5}
  pooled: {type: pool, inputs: states, mode: last}
  target: {type: labels, inputs: mood}
  logits: {type: mlp, inputs: pooled, size: target}
  loss: {type: cross_entropy, inputs: [logits, target]}
  accuracy: {type: accuracy, inputs: [logits, target]}
  f1: {type: f1, inputs: [logits, target]}
  prediction: {type: decode, inputs: logits}
  predictions: {type: export, inputs: [mood, prediction, logits]}
training:
  epochs: 3
  batch_size: 16
  optimizer: {type: adam, lr: 2e-2}
