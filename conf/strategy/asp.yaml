# Show its keys and defaults with: python -m trainer +strategy=asp --cfg job
asp: {}
