# Show its keys and defaults with: python -m trainer +strategy=recompute --cfg job
recompute: {}
