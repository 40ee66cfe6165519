# Show its keys and defaults with: python -m trainer +strategy=compile --cfg job
compile: {}
