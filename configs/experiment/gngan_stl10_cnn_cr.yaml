# @package _global_
defaults:
  - gngan_stl10_cnn
  - override /penalty: consistency
