# @package _global_
defaults:
  - gngan_cifar10_cnn
  - override /penalty: consistency
