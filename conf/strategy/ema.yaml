# Show its keys and defaults with: python -m trainer +strategy=ema --cfg job
ema: {}
