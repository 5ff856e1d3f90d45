# easy-VQA with factorized bilinear pooling.
extends: ../easy_vqa.yaml

pipeline:
  fused: {type: bilinear, mode: factorized, size: 64, factors: 2}
