mask_generator_kwargs:
  irregular_proba: 1
  irregular_kwargs: {min_times: 4, max_times: 5, max_len: 100, max_width: 50, max_angle: 4}
  box_proba: 0.3
  box_kwargs: {min_times: 1, max_times: 5, bbox_min_size: 10, bbox_max_size: 50, margin: 0}
