# The gated softmax on MNIST. docs/gated-softmax.md has the settings for RBM pretraining followed by L-BFGS.
init: rand
model:
  class_path: rgc_lightning.gated_softmax.classifier.GatedSoftmaxClassifier
  init_args:
    in_features: 784
    num_classes: 10
    hidden: 56
    factors: null
    hidden_bias: -8.0
    pretrain_steps: 0
    optimizer: adamw
    lr: 0.007
    weight_decay: 0.2
    dropout: 0.3
data:
  class_path: rgc_lightning.gated_softmax.data.PixelDataModule
  init_args:
    root: data
    dataset: mnist
    batch_size: 256
trainer:
  max_epochs: 30
  precision: bf16-mixed
