_target_: lightning_video.data.TokenRows
path: ???              # an int32 row file, such as the rows.bin that prepare writes
validation_rows: null  # held out, at its end; by default those that prepare held out
batch_size: 8
validation_batch_size: 8
workers: 0
