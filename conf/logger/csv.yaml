# @package _global_
# metrics.csv, which every run writes, and nothing else.
logger: null
