# The first stage of smollm2-siglip: the new projector alone learns from captions. Give it data.train.
extends: smollm2-siglip.yaml
train: {freeze: [tower, text]}
optimizer: {lr: 1e-3, groups: []}
