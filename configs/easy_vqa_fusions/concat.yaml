# easy-VQA with picture and question side by side.
extends: ../easy_vqa.yaml

pipeline:
  fused: {type: concat}
