# @package _global_
# The CIFAR-10 set-up of R3GAN (Huang et al. 2024). docs/models.md lists what differs.
defaults:
  - override /dataset: cifar10
  - override /model: r3gan
  - override /normalization: none
  - override /penalty: r1_r2
  - _self_

depth: 27
loss: relativistic
augment: diffaugment
model:
  width: 768
  generator_width: 768
  latent_size: 64
  conditional: true
penalty:
  weight: 0.05
  before_augmentation: true
train:
  steps: 488281 # 250 million images
  batch_size: 512
  lr_generator: 2e-4
  lr_discriminator: 2e-4
  lr_decay: none
  beta1: 0.0
  beta2: 0.9
schedule:
  images: 20000000
  rate: 0.25
  penalty: 0.1
  beta2: 0.99
  half_life: 5000000
  augment: 0.55
