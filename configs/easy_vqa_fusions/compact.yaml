# easy-VQA with compact bilinear pooling.
extends: ../easy_vqa.yaml

pipeline:
  fused: {type: bilinear, mode: compact, size: 512}
