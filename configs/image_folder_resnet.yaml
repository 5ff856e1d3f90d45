# Classifies your own pictures with a linear layer on a frozen ResNet-50. Needs the extra `pretrained`.
# Data: a folder with a subfolder for each class, such as images/cat/1.jpg, under data_dir.
seed: 1

parameters:
  data_dir: data

data:
  pictures:
    format: image_folder
    stratify: label
    train: $data_dir/images
    validation: 15%
    test: 15%

pipeline:
  pixels: {type: pretrained_pixels, inputs: image, model: microsoft/resnet-50}
  features: {type: pretrained, inputs: pixels, freeze: true}
  target: {type: labels, inputs: label}
  logits: {type: mlp, inputs: features, size: target}
  loss: {type: cross_entropy, inputs: [logits, target]}
  accuracy: {type: accuracy, inputs: [logits, target]}
  prediction: {type: decode, inputs: logits}
  predictions: {type: export, inputs: [image, label, prediction]}
  examples: {type: image_grid, inputs: [pixels, label, prediction]}

training:
  epochs: 20
  batch_size: 32
  optimizer: {type: adam, lr: 3e-3}
  schedule: cosine
