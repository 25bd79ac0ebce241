# @package _global_
defaults:
  - /recipe/gngan_resnet@_global_
  - override /dataset: stl10
  - override /model: resnet
