# Show its keys and defaults with: python -m trainer +strategy=qat --cfg job
qat: {}
