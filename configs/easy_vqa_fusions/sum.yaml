# easy-VQA with the sum of picture and question.
extends: ../easy_vqa.yaml

pipeline:
  fused: {mode: sum}
