# @package _global_
# GN-GAN's set-up with WGAN-GP's loss, penalty and five steps of D.
defaults:
  - gngan_cifar10_cnn
  - override /normalization: none
  - override /penalty: wgan_gp
  - _self_

loss: wasserstein
train:
  discriminator_steps: 5
