"""Makes the corrections behind the `distilled_in1k` weights. See docs/distillation.md."""
