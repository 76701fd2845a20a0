# The CAT authors' ImageNet-1k recipe, for a global batch of 1,024: eight devices at 128.
model: cat_base
drop_path: 0.3
epochs: 300
batch_size: 128
amp: true
amp_dtype: bfloat16

opt: adamw
weight_decay: 0.05
clip_grad: 5.0
lr_base: 5.0e-4
lr_base_size: 512
lr_base_scale: linear  # train.py would scale AdamW's rate by the square root.
sched: cosine
sched_on_updates: true
warmup_epochs: 20
# train.py does not scale these two. For another global batch B, use 5e-7 and 5e-6 times B / 512.
warmup_lr: 1.0e-6
min_lr: 1.0e-5

aa: rand-m9-mstd0.5-inc1
color_jitter: 0.4
mixup: 0.8
cutmix: 1.0
reprob: 0.25
remode: pixel
smoothing: 0.1
train_interpolation: bicubic
crop_pct: 0.875
