# @package _global_
defaults:
  - /recipe/gngan_resnet@_global_
  - override /dataset: cifar10
  - override /model: resnet
