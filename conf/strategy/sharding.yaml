# Show its keys and defaults with: python -m trainer +strategy=sharding --cfg job
sharding: {}
