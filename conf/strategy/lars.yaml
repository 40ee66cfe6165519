# Show its keys and defaults with: python -m trainer +strategy=lars --cfg job
lars: {}
