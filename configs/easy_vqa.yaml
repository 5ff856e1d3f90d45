# Answers questions about pictures of shapes: a convnet and a GRU, joined by a product.
# Data: Victor Zhou's easy-VQA, the folder easy_vqa/data of https://github.com/vzhou842/easy-VQA or of the package
# easy-vqa on PyPI. Pack its content (train/, test/) as easy-vqa/easy-vqa.tar.gz under data_dir.
seed: 1

parameters:
  data_dir: data

data:
  easy_vqa:
    columns: [question, answer, image_id]
    group: image_id  # no picture is in both training and validation
    train: $data_dir/easy-vqa/easy-vqa.tar.gz/train/questions.json
    validation: 10%
    test: $data_dir/easy-vqa/easy-vqa.tar.gz/test/questions.json

pipeline:
  pixels: {type: image, inputs: image_id, template: "images/{}.png"}
  moved: {type: augment, inputs: pixels, flip: 0.5, flip_vertical: 0.5, shift: 2, fill: 1}
  maps: {type: convnet, inputs: moved, channels: [16, 32, 64], stride: [2, 1, 1], norm: batch}
  pooled: {type: reduce, inputs: maps, mode: max, axis: [1, 2]}
  picture: {type: torch.nn.BatchNorm1d, inputs: pooled}

  words: {type: tokens, inputs: question, lowercase: true}
  embedded: {type: embedding, inputs: words, size: 32, std: 1}
  states: {type: rnn, inputs: embedded, cell: gru, size: 64}
  asked: {type: pool, inputs: states, mode: max}

  fused: {type: combine, inputs: [picture, asked], mode: product, size: 64}
  target: {type: labels, inputs: answer}
  logits: {type: mlp, inputs: fused, hidden: [256, 128], norm: layer, size: target}
  loss: {type: cross_entropy, inputs: [logits, target]}
  accuracy: {type: accuracy, inputs: [logits, target]}
  prediction: {type: decode, inputs: logits}
  predictions: {type: export, inputs: [image_id, question, answer, prediction]}
  examples: {type: image_grid, inputs: [pixels, question, answer, prediction]}

training:
  epochs: 20
  optimizer: {type: adam, lr: 4e-3}
  schedule: cosine
