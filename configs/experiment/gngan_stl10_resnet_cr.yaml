# @package _global_
defaults:
  - gngan_stl10_resnet
  - override /penalty: consistency
