# The gated settings that tables.py compares on validation: arguments of `fit_gated` and `GatedSoftmaxClassifier`.
# They are a short list from wider searches, which used the training and validation rows only.
mnist:
  full:
    - &mnist {epochs: 30, batch_size: 256, precision: bf16-mixed, hidden_bias: -8.0, lr: 0.007, weight_decay: 0.2, dropout: 0.3}
    - {<<: *mnist, hidden_bias: -6.0, lr: 0.005, dropout: 0.25}
  factored:
    - {<<: *mnist, factors: 256, hidden_bias: -6.0, lr: 0.005, weight_decay: 0.05, dropout: 0.3}
rectangles:
  full:
    - &rbm {epochs: 2, optimizer: lbfgs, hidden: 100, hidden_bias: -2.0, pretrain_steps: 4000, pretrain_weight_decay: 1.5}
    - {<<: *rbm, center: false}
    - {<<: *rbm, hidden_bias: 0.0}
    - {<<: *rbm, pretrain_steps: 2000}
    - {<<: *rbm, pretrain_weight_decay: 2.0}
    - {<<: *rbm, pretrain_persistent: false}
    - {epochs: 100, batch_size: 128, hidden_bias: -6.0, center: false, dropout: 0.5}
  factored:
    - &factored-rbm {<<: *rbm, factors: 64}
    - {<<: *factored-rbm, center: false}
    - {<<: *factored-rbm, hidden_bias: 0.0}
    - {<<: *factored-rbm, pretrain_steps: 2000}
    - {<<: *factored-rbm, pretrain_weight_decay: 2.0}
rectangles-images:
  full:
    - &plain {epochs: 40, batch_size: 128, precision: bf16-mixed, hidden_bias: -5.0, lr: 0.01, weight_decay: 0.1, dropout: 0.2}
    - {<<: *plain, hidden: 256, epochs: 80}
  factored:
    - {<<: *plain, hidden: 256, factors: 128, hidden_bias: -4.0, lr: 0.003, epochs: 80}
convex:
  full:
    - &convex
      <<: *plain
      epochs: 60
      hidden: 256
      hidden_bias: -8.0
      lr: 0.003
      dropout: 0.05
      pretrain_steps: 1500
      pretrain_lr: 0.01
      pretrain_weight_decay: 0.1
      pretrain_persistent: false
    - &longer {<<: *convex, hidden: 128, pretrain_steps: 6000, weight_decay: 0.3}
    - {<<: *longer, weight_decay: 0.6}
    - {<<: *longer, hidden: 64, pretrain_steps: 12000}
    - {<<: *longer, epochs: 120, lr: 0.002}
    - {<<: *convex, pretrain_steps: 0}
  factored:
    - {<<: *convex, factors: 256, lr: 0.001}
    - {<<: *convex, factors: 128}
    - {<<: *longer, factors: 128}
    - {<<: *longer, factors: 64, weight_decay: 0.1}
rotated: &digits
  full:
    - *plain
    - {<<: *plain, hidden_bias: -7.0, dropout: 0.1}
  factored:
    - {<<: *plain, factors: 256, lr: 0.005}
background-random:
  full:
    - &noise
      <<: *plain
      epochs: 15
      hidden: 25
      hidden_bias: -2.0
      lr: 0.0005
      dropout: 0.5
      pretrain_steps: 4000
      pretrain_weight_decay: 0.3
    - {<<: *plain, epochs: 15}
  factored:
    - {<<: *noise, factors: 128}
background-image: *digits
rotated-background: *digits
