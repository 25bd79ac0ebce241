# @package _global_
defaults:
  - gngan_cifar10_resnet
  - override /penalty: consistency
