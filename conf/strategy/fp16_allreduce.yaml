# Show its keys and defaults with: python -m trainer +strategy=fp16_allreduce --cfg job
fp16_allreduce: {}
