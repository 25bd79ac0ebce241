# @package _global_
defaults:
  - /recipe/gngan_cnn@_global_
  - override /dataset: cifar10
  - override /model: cnn
