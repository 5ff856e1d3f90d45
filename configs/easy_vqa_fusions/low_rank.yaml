# easy-VQA with low-rank bilinear pooling.
extends: ../easy_vqa.yaml

pipeline:
  fused: {type: bilinear, mode: low_rank, size: 128}
