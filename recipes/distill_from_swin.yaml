# Swin-T teaches the CAT that inherited its weights, on ImageNet-1k, so that CPSA learns to stand in for the shifts.
model: cat_small.swin_in1k
pretrained: true
kd_model_name: swin_tiny_patch4_window7_224.ms_in1k
kd_distill_type: logit
kd_temperature: 1.0
task_loss_weight: 0.5
drop_path: 0.1
epochs: 30
batch_size: 128
amp: true
amp_dtype: bfloat16
model_ema: true
model_ema_decay: 0.9998

opt: adamw
weight_decay: 0.05
clip_grad: 5.0
lr_base: 1.0e-4
lr_base_size: 512
lr_base_scale: linear
sched: cosine
sched_on_updates: true
warmup_epochs: 2
warmup_lr: 1.0e-6
min_lr: 1.0e-6

aa: rand-m9-mstd0.5-inc1
mixup: 0.8
cutmix: 1.0
reprob: 0.25
remode: pixel
smoothing: 0.1
train_interpolation: bicubic
