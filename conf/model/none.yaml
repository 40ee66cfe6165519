# @package _global_
# For a task that builds its own model.
model: null
