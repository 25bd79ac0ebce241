# @package _global_
defaults:
  - /recipe/gngan_cnn@_global_
  - override /dataset: stl10
  - override /model: cnn
