# @package _global_
strategy: single
