# @package _global_
# metrics.csv is always written.
logger: null
