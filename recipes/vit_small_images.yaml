# A ViT from scratch on 32×32 images. Pass --data-dir and --num-classes.
model: vit_sincos_tiny_patch4_32
model_kwargs: {patch_norm: true}
gp: avg
drop_path: 0.1
epochs: 100
batch_size: 64
checkpoint_hist: 1

opt: adamw
opt_kwargs: {fused: true}
weight_decay: 0.05
clip_grad: 1.0
lr: 7.0e-4
sched: cosine
sched_on_updates: true
warmup_epochs: 1
warmup_lr: 1.0e-6
min_lr: 1.0e-5

scale: [0.7, 1.0]
color_jitter: 0.1
smoothing: 0.1
train_interpolation: bicubic
