# @package _global_
# GN-GAN's set-up with only the constraint changed.
defaults:
  - gngan_cifar10_cnn
  - override /normalization: spectral_reshaped
