# Show its keys and defaults with: python -m trainer +strategy=lora --cfg job
lora: {}
