# Show its keys and defaults with: python -m trainer +strategy=gradient_merge --cfg job
gradient_merge: {}
