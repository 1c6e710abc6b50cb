# metrics.csv, which every run writes, and nothing else.
