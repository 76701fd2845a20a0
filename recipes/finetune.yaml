# Fine-tunes on a folder with train/<class>/ and validation/<class>/. Pass --data-dir and --num-classes.
# `timm-cat finetune` takes its settings from this file too.
model: cat_small
pretrained: true
head_init_scale: 0.0  # A random head would send noise into the pretrained weights.
drop_path: 0.0
epochs: 10
batch_size: 32
checkpoint_hist: 1

opt: adamw
opt_kwargs: {fused: true}
weight_decay: 0.05
clip_grad: 5.0
lr: 1.0e-4
sched: cosine
sched_on_updates: true
warmup_epochs: 0  # train.py takes whole epochs, and one is too much of a short run.
min_lr: 1.0e-6

crop_pct: 0.95
scale: [0.85, 1.0]
ratio: [0.9, 1.1]
color_jitter: 0.0
smoothing: 0.1
train_interpolation: bicubic
