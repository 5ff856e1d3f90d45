# LeNet-5 on MNIST, with ReLU, max pooling and affine augmentation.
# Data: the four .gz files of MNIST (LeCun, Cortes and Burges), from http://yann.lecun.com/exdb/mnist/, in mnist/ under
# data_dir.
seed: 1

parameters:
  data_dir: data

data:
  mnist:
    format: idx
    train:
      files:
        image: $data_dir/mnist/train-images-idx3-ubyte.gz
        digit: $data_dir/mnist/train-labels-idx1-ubyte.gz
    validation: 10%
    test:
      files:
        image: $data_dir/mnist/t10k-images-idx3-ubyte.gz
        digit: $data_dir/mnist/t10k-labels-idx1-ubyte.gz

pipeline:
  pixels: {type: image, inputs: image}
  moved: {type: augment, inputs: pixels, shift: 1, rotate: 10, scale: 0.1}
  maps: {type: convnet, inputs: moved, channels: [6, 16], kernel: 5, padding: [2, 0]}
  flat: {type: flatten, inputs: maps}
  target: {type: labels, inputs: digit}
  # LeNet-5's third convolution covers its whole input, so it is the linear layer of width 120.
  logits: {type: mlp, inputs: flat, hidden: [120, 84], size: target}
  loss: {type: cross_entropy, inputs: [logits, target]}
  accuracy: {type: accuracy, inputs: [logits, target]}
  prediction: {type: decode, inputs: logits}
  predictions: {type: export, inputs: [digit, prediction]}
  mistakes: {type: image_grid, inputs: [pixels, digit, prediction], mistakes: true}

training:
  epochs: 12
  batch_size: 128
  optimizer: {type: adam, lr: 4e-3}
  schedule: cosine
